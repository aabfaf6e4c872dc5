"""Axes, and the transforms that derive axes from axes. A transform never changes an extent."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from xdsl.parser import Parser

from fuser.dialects.fields import DECLARATION, EXPR, FLAG, VAR, WORD, one_of
from fuser.dialects.index import ONE, ZERO, Const, Expr, Var, ceildiv, is_size, loop_var, xor
from fuser.dialects.index.parse import declare
from fuser.dialects.kernel.control import extent_of
from fuser.dialects.op import Op, Prop


class AxisOp(Op):
    """Declares a root axis."""

    name = "iterdomain.axis"
    syntax = "$axis"
    axis = Prop(DECLARATION)

    def verify_(self) -> None:
        extent = self.axis.extent
        self.check(extent is not None and extent.hi > 0, "needs a positive extent: `i < extent`")
        self.check(is_size(extent_of(self.axis)), "an extent can depend only on symbols")


class Transform(Op):
    """Derives `outputs` from `inputs`, so that each point of the inputs is visited once."""

    @property
    def inputs(self) -> tuple[Var, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Var, ...]:
        raise NotImplementedError

    def forward(self) -> Sequence[Expr]:
        """The outputs, as expressions of the inputs."""
        raise NotImplementedError

    def backward(self) -> Sequence[Expr]:
        """The inputs, as expressions of the outputs."""
        raise NotImplementedError

    def declares(self) -> Iterator[Var]:
        return iter(self.outputs)

    def after_parsing(self, parser: Parser) -> None:
        self.verify_fields()
        self.verify_()
        for axis in self.outputs:
            declare(parser, axis)

    def verify_(self) -> None:
        self.check(all(v.extent is not None for v in self.inputs), "works on axes")
        self.check(len(set(self.inputs)) == len(self.inputs), "needs two different axes")


@functools.lru_cache(maxsize=1 << 12)
def _halves(axis: Var, factor: Expr, parts: bool, slack: int, *names: str) -> tuple[Var, ...]:
    rest = ceildiv(extent_of(axis) + slack, factor)
    rest = ONE if rest.hi == 1 else rest  # An extent is never 0, so one of at most 1 is 1.
    return tuple(map(loop_var, names, (factor, rest) if parts else (rest, factor)))


class SplitOp(Transform):
    """`axis = outer * (the inner extent) + inner - shift`.

    The factor is the inner extent, or with `parts` the outer one. A `shift` in [0, factor) may
    depend on other axes. If the factor does not divide the extent, the last piece runs past the
    end. `analyze-non-divisible-splits` records what is done about that: the split is proved to be
    `even`, is `checked` to be even at launch, or is `guarded` in each stage.
    """

    name = "iterdomain.split"
    syntax = "$axis by $factor{ parts$parts}{ shift $shift} into $outer, $inner{ is $status}"
    axis = Prop(VAR)
    factor = Prop(EXPR)
    outer = Prop(WORD)
    inner = Prop(WORD)
    parts = Prop(FLAG, False)
    shift = Prop[Expr](EXPR, ZERO)
    status = Prop(one_of(("even", "checked", "guarded")), "")

    @property
    def inputs(self) -> tuple[Var, ...]:
        return (self.axis,)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return _halves(self.axis, self.factor, self.parts, self.shift.hi, self.outer, self.inner)

    def forward(self) -> Sequence[Expr]:
        step = extent_of(self.outputs[1])
        return (self.axis + self.shift) // step, (self.axis + self.shift) % step

    def backward(self) -> Sequence[Expr]:
        outer, inner = self.outputs
        return (outer * extent_of(inner) + inner - self.shift,)

    def verify_(self) -> None:
        super().verify_()
        self.check(self.factor.lo > 0 and is_size(self.factor), "the factor is a positive size")
        self.check(self.shift.lo >= 0 and self.shift.hi < self.factor.lo, "0 <= shift < factor")
        self.check(self.axis not in self.shift.vars, "an axis cannot be shifted by itself")


class MergeOp(Transform):
    """`merged = outer * (the inner extent) + inner`."""

    name = "iterdomain.merge"
    syntax = "$outer, $inner into $merged"
    outer = Prop(VAR)
    inner = Prop(VAR)
    merged = Prop(WORD)

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.outer, self.inner

    @property
    def outputs(self) -> tuple[Var, ...]:
        return (loop_var(self.merged, extent_of(self.outer) * extent_of(self.inner)),)

    def forward(self) -> Sequence[Expr]:
        return (self.outer * extent_of(self.inner) + self.inner,)

    def backward(self) -> Sequence[Expr]:
        merged, step = self.outputs[0], extent_of(self.inner)
        return merged // step, merged % step


class SwizzleOp(Transform):
    """Permutes `b` differently for each `a`: by xor at a power-of-two extent, else cyclically."""

    name = "iterdomain.swizzle"
    syntax = "$a, $b into $new_a, $new_b"
    a = Prop(VAR)
    b = Prop(VAR)
    new_a = Prop(WORD)
    new_b = Prop(WORD)

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.a, self.b

    @property
    def outputs(self) -> tuple[Var, ...]:
        return loop_var(self.new_a, extent_of(self.a)), loop_var(self.new_b, extent_of(self.b))

    def _mix(self, a: Var, b: Var, direction: int) -> Sequence[Expr]:
        size = extent_of(b)
        if isinstance(size, Const) and size.lo.bit_count() == 1:
            return a, xor(b, a % size)
        return a, (b + a * direction) % size

    def forward(self) -> Sequence[Expr]:
        return self._mix(self.a, self.b, -1)

    def backward(self) -> Sequence[Expr]:
        a, b = self.outputs
        return self._mix(a, b, 1)


class ReverseOp(Transform):
    """Walks an axis from its end."""

    name = "iterdomain.reverse"
    syntax = "$axis into $backwards"
    axis = Prop(VAR)
    backwards = Prop(WORD)

    @property
    def inputs(self) -> tuple[Var, ...]:
        return (self.axis,)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return (loop_var(self.backwards, extent_of(self.axis)),)

    def forward(self) -> Sequence[Expr]:
        return (extent_of(self.axis) - 1 - self.axis,)

    def backward(self) -> Sequence[Expr]:
        return (extent_of(self.axis) - 1 - self.outputs[0],)


OPS: list[type[Op]] = [AxisOp, SplitOp, MergeOp, SwizzleOp, ReverseOp]
