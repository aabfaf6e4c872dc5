"""Stages, and the ops of their bodies that touch arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Attribute
from xdsl.parser import Parser

from fuser.dialects.dtypes import ATOMIC_OPS, ATOMIC_TYPES, I64, U32, combines
from fuser.dialects.fields import CONDITION, EXPRS, FLAG, INT, TEXT, VAR, VARS, Kind, many, one_of
from fuser.dialects.index import TRUE, Expr, Var, is_size
from fuser.dialects.iterdomain.axes import AxisOp, Transform
from fuser.dialects.kernel.control import LOOP_KINDS, extent_of
from fuser.dialects.kernel.tiles import INSTRUCTION
from fuser.dialects.op import READING, Body, Op, Operand, Operands, Prop
from fuser.dialects.reducers import REDUCERS
from fuser.dialects.scalar import ScalarOp
from fuser.dialects.tensor.host import Function
from fuser.dialects.types import Array, array_of, dtype_of

BLOCK_KINDS = ("BIDx", "BIDy", "BIDz")
THREAD_KINDS = ("TIDx", "TIDy", "TIDz")
PARALLEL_KINDS = (*BLOCK_KINDS, "cluster", *THREAD_KINDS)
"""In the order of `Launch.vars`."""
KINDS = (*PARALLEL_KINDS, *LOOP_KINDS)
MEMORIES = ("local", "shared", "global")
VIAS = ("cp.async", "tma")
MOST = 1 << 20
"""The inline depth that asks for as much as is legal."""


class Loop(NamedTuple):
    axis: Var
    kind: str = "serial"

    @property
    def extent(self) -> Expr:
        return extent_of(self.axis)

    def __str__(self) -> str:
        return self.axis.name if self.kind == "serial" else f"{self.axis}: {self.kind}"


def _parse_loop(parser: Parser) -> Loop:
    axis = VAR.parse(parser)
    bound = parser.parse_optional_punctuation(":")
    return Loop(axis, parser.parse_keyword_in(KINDS) if bound else "serial")


_LOOP = Kind(_parse_loop).limited(
    lambda x: isinstance(x, Loop) and isinstance(x.axis, Var) and x.kind in KINDS,
    f"a loop of a kind among {', '.join(KINDS)}",
)
DEPTH: Kind[int] = Kind(
    lambda parser: MOST if parser.parse_optional_keyword("most") else INT.parse(parser),
    lambda depth: "most" if depth == MOST else str(depth),
    accepts=INT.accepts,
    wanted=INT.wanted,
)


class FuncOp(Function):
    """One fusion, as axes and stages. `schedule` says who has scheduled it, if anyone has.

    Its registers are limited so that `resident` blocks fit on a multiprocessor together.
    """

    name = "iterdomain.func"
    syntax = "$sym_name$arguments{ schedule $schedule}{ resident $resident} $body"
    schedule = Prop(one_of(("manual", "automatic")), "")
    resident = Prop(INT, 0)

    def verify_(self) -> None:
        super().verify_()
        for op in self.body.ops:
            self.check(
                isinstance(op, AxisOp | Transform | MailboxOp | StageOp), f"cannot hold {op.name}"
            )
        self.check(self.resident >= 0, "a count is too low")
        names = [v.name for op in self.body.ops if isinstance(op, Op) for v in op.declares()]
        self.check(len(set(names)) == len(names), "two axes have one name")


class MailboxOp(Op):
    """An array of ui32 in which a block leaves values for the blocks with higher numbers.

    Each element is written at most once, and a read of it waits for that.
    """

    name = "iterdomain.mailbox"
    syntax = ": $type"

    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), FuncOp), "belongs directly in iterdomain.func")
        self.check(dtype_of(self.result) is U32, "holds ui32")


class StageOp(Op):
    """Runs its body at each point of `domain`. Its results are arrays over the axes it `keeps`.

    With `reducers`, what the body yields is reduced along all axes that are not kept. A stage that
    runs `along` a kept axis is a scan instead: each point has the reduction of all points up to it.
    Such a stage has its results twice, first with that point's own term and then without.

    The `loops` derive from the domain, and the first `depth` of them are shared with the consumers.
    The stage's buffer is indexed by the other loops, or by `layout`, whose last axis is `padding`
    longer. `guards` are the axes whose range the stage tests. Along the launch dimensions `owners`,
    only index 0 writes. The stage runs no earlier than in launch number `launch` of its fusion.

    `matmul` marks a sum of products that may run on the tensor cores, by `instruction`. The other
    fields record schedule primitives: `delayed` is set by `delay`, `in_turn` by `take_turns`, `via`
    by `copy_via`, `swizzle` by `set_layout`, `buffers` and `specialized` by `circular_buffer`, and
    `serial` by `serialize_grid_reduction`.
    """

    name = "iterdomain.stage"
    syntax = (
        "$label over $domain keeps $keeps{ reduce $reducers}{ along $running}"
        "{ matmul$matmul}{ on $instruction}{ delayed$delayed}{ in_turn$in_turn} loops $loops"
        "{ in $memory}{ via $via}{ inline $depth}{ layout $layout}{ padding $padding}"
        "{ swizzle $swizzle}{ buffers $buffers}{ specialized$specialized}{ serial$serial}"
        "{ launch $launch}{ guard $guards}{ owner $owners} $body"
    )
    label = Prop(TEXT)
    domain = Prop(VARS)
    keeps = Prop(VARS)
    loops = Prop(many(_LOOP))
    body = Body()
    reducers = Prop(many(one_of(REDUCERS)), ())
    running = Prop[Var | None](VAR, None)  # type: ignore[arg-type]
    matmul = Prop(FLAG, False)
    instruction = Prop(INSTRUCTION, "")
    delayed = Prop(FLAG, False)
    in_turn = Prop(FLAG, False)
    memory = Prop(one_of(MEMORIES), "local")
    via = Prop(one_of(VIAS), "")
    depth = Prop(DEPTH, 0)
    layout = Prop(VARS, ())
    padding = Prop(INT, 0)
    swizzle = Prop(INT, 0)
    buffers = Prop(INT, 1)
    specialized = Prop(FLAG, False)
    serial = Prop(FLAG, False)
    launch = Prop(INT, 0)
    guards = Prop(VARS, ())
    owners = Prop(many(one_of(PARALLEL_KINDS)), ())

    def infer(self) -> Sequence[Attribute]:
        self.check(
            all(v.extent is not None for v in self.exprs() if isinstance(v, Var)), "needs axes"
        )
        last = self.body.last_op
        values = last.values if isinstance(last, YieldOp) else ()
        shape = [extent_of(axis) for axis in self.keeps]
        return [Array.of(shape, dtype_of(value)).ir for value in values] * self._sets

    @property
    def _sets(self) -> int:
        return 1 if self.running is None else 2

    def exprs(self) -> Iterator[Expr]:
        yield from super().exprs()
        yield from (loop.axis for loop in self.loops)

    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), FuncOp), "belongs directly in iterdomain.func")
        for axes in (self.domain, self.keeps, [loop.axis for loop in self.loops]):
            self.check(len(set(axes)) == len(axes), f"{list(axes)} repeats an axis")
        self.check(
            self.reducers or set(self.keeps) == set(self.domain), "must keep or reduce each axis"
        )
        width = sum(REDUCERS[name].width for name in self.reducers)
        self.check(
            width * self._sets in (0, len(self.results)), f"its reducers need {width} values"
        )
        if self.running is not None:
            keeps_all = self.running in self.keeps and set(self.keeps) == set(self.domain)
            self.check(
                self.reducers and keeps_all, "runs along an axis with a reducer, keeping all"
            )
        self.check(
            min(self.depth, self.padding, self.launch, self.buffers - 1) >= 0, "a count is too low"
        )
        self.check(self.swizzle in (0, 32, 64, 128), "a swizzle spans 32, 64 or 128 bytes")
        known = set(self.domain)
        for op in self.body.ops:
            self.check(isinstance(op, ScalarOp | BodyOp), f"cannot hold {op.name}")
            assert isinstance(op, Op)
            if isinstance(op, TermOp):
                continue
            source = op.source.owner if isinstance(op, ReadOp) else None
            # A stage may keep a derived axis, which its reader then derives too.
            shared = source.keeps if isinstance(source, StageOp) else ()
            for v in (v for e in op.exprs() if e not in shared for v in e.vars):
                is_known = v in known or is_size(v) or v in self._derived_axes()
                op.check(is_known, f"`{v}` is not in the stage's domain")
            known.update(op.declares())

    def _derived_axes(self) -> set[Var]:
        """The axes on the way from the domain to the loops, such as the number of a tile."""
        found = {loop.axis for loop in self.loops}
        for op in reversed([*self.parent.ops] if self.parent else []):
            if isinstance(op, Transform) and found.issuperset(op.outputs):
                found.update(op.inputs)
        return found


class BodyOp(Op):
    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), StageOp), "belongs directly in iterdomain.stage")


class ReadOp(BodyOp):
    """An element of an argument or of an earlier stage; 0 where `mask` fails."""

    name = "iterdomain.read"
    traits = READING
    syntax = "$source$index{ if $mask}"
    source = Operand("array")
    index = Prop(EXPRS)
    mask = Prop(CONDITION, TRUE)

    def infer(self) -> Sequence[Attribute]:
        source = array_of(self.source)
        self.check(len(self.index) == source.rank, f"needs {source.rank} indices")
        return [source.dtype.ir]


class WriteOp(BodyOp):
    """Stores an element of an argument where `mask` holds; with `combine`, atomically."""

    name = "iterdomain.write"
    syntax = "$value to $target$index{ if $mask}{ combine $combine}"
    value = Operand("scalar")
    target = Operand("array")
    index = Prop(EXPRS)
    mask = Prop(CONDITION, TRUE)
    combine = Prop(one_of(ATOMIC_OPS), "")

    def verify_(self) -> None:
        super().verify_()
        target = array_of(self.target)
        self.check(not isinstance(self.target.owner, StageOp), "the target must be an argument")
        self.check(len(self.index) == target.rank, f"needs {target.rank} indices")
        self.check(self.value.type == target.dtype.ir, f"needs a value of type {target.dtype}")
        self.check(not self.combine or combines(self.combine, target.dtype), ATOMIC_TYPES)


class TermOp(BodyOp):
    """Passes on the `term` of a reduction unchanged, with a note on the serial loop `axis`."""

    term = Operand("scalar")
    axis = Prop(VAR)

    def infer(self) -> Sequence[Attribute]:
        return [self.term.type]

    def verify_(self) -> None:
        super().verify_()
        stage = self.parent_op()
        assert isinstance(stage, StageOp)
        walks = stage.reducers and dict(stage.loops).get(self.axis) == "serial"
        self.check(walks, f"`{self.axis}` must be a serial loop of a reduction")
        final = all(isinstance(use.operation, TermOp | YieldOp) for use in self.result.uses)
        self.check(final, "its result can only be yielded")


class RescaleOp(TermOp):
    """At the start of each step of the loop, the sum so far is multiplied by `factor`."""

    name = "iterdomain.rescale"
    syntax = "$term by $factor along $axis"
    factor = Operand("scalar")

    def verify_(self) -> None:
        super().verify_()
        self.check(self.factor.type == self.term.type, "the factor needs the term's type")


class LiveOp(TermOp):
    """Promises that steps of the loop before `first` or from `end` on leave the result as it is.

    Those steps are skipped if every stage whose result is used after the loop promises the same.
    """

    name = "iterdomain.live"
    syntax = "$term from $first to $end along $axis"
    first = Operand("scalar")
    end = Operand("scalar")

    def verify_(self) -> None:
        super().verify_()
        self.check(self.first.type == self.end.type == I64.ir, "its bounds are i64")


class YieldOp(BodyOp):
    """Gives a stage its values."""

    name = "iterdomain.yield"
    syntax = "$values"
    values = Operands("scalar")

    def verify_(self) -> None:
        super().verify_()
        self.check(self.next_op is None, "must come last")


OPS: list[type[Op]] = [FuncOp, MailboxOp, StageOp, ReadOp, WriteOp, RescaleOp, LiveOp, YieldOp]
