"""Tensor ops that order or accumulate the elements along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Attribute
from xdsl.parser import Parser

from fuser.dialects.dtypes import BY_NAME, DType, Number
from fuser.dialects.fields import COUNT, FLAG, INT, INTS, NUMBER, WORD, Kind, many
from fuser.dialects.index import ceildiv, divides, expr
from fuser.dialects.op import Op, Operands, Prop
from fuser.dialects.scalar_ops import result_dtype
from fuser.dialects.tensor.compute import TensorOp
from fuser.dialects.types import Array, dtype_of


class Step(NamedTuple):
    """A scalar op of a combiner, whose operands are numbered values.

    An `op` that names a dtype is a cast, or with no operands the literal `value`.
    """

    op: str
    args: tuple[int, ...] = ()
    value: Number = 0


def _parse_step(parser: Parser) -> Step:
    op = WORD.parse(parser)
    args = tuple(INTS.parse(parser))
    return Step(op, args, 0 if args else NUMBER.parse(parser))


def _spell_step(step: Step) -> str:
    return f"{step.op} {INTS.spell(step.args)}" + (
        "" if step.args else f" {NUMBER.spell(step.value)}"
    )


STEP: Kind[Step] = Kind(_parse_step, _spell_step).of_type(Step, "a step")


class Algebra(NamedTuple):
    """How to do the steps of a combiner on one kind of value."""

    apply: Callable[..., Any]
    cast: Callable[[Any, DType], Any]
    constant: Callable[[Number, DType], Any]


class OrderedOp(TensorOp):
    """Works along `axis` of all its operands together, afresh in each `block`, unless that is 0."""

    args = Operands("array")
    axis = Prop(INT)
    block = Prop(COUNT, 0)

    @property
    def kept(self) -> range | None:
        """The places of each block that the results have, if not all."""
        raise NotImplementedError

    def infer(self) -> Sequence[Attribute]:
        shape, dtypes = list(self.common_shape(self.args)), [*map(dtype_of, self.args)]
        self.check_axes([self.axis], len(shape))
        self.check(not self.block & (self.block - 1), "a block is a power of two")
        if self.kept is not None:
            length = shape[self.axis]
            self.check(self.kept.stop <= (self.block or length.lo), "keeps more than there is")
            whole = (
                not self.block
                or divides(self.block, length)
                or self.kept.stop <= length.lo <= length.hi <= self.block
            )
            self.check(whole, "to keep a part of each block, it needs whole blocks")
            blocks = ceildiv(length, self.block) if self.block else expr(1)
            shape[self.axis] = blocks * len(self.kept)
        return [Array.of(shape, dtype).ir for dtype in dtypes]


class SortOp(OrderedOp):
    """Sorts upwards by the first operand, then by the next, and so on. It may `keep` the first few.

    NaN is the largest, but only a single operand may have any. One that `merges` needs blocks that
    rise and then fall, or a rotation of such.
    """

    name = "tensor.sort"
    syntax = "$args along $axis{ block $block}{ keep $keep}{ merges$merges}"
    keep = Prop(COUNT, 0)
    merges = Prop(FLAG, False)

    @property
    def kept(self) -> range | None:
        return range(self.keep) if self.keep else None

    def verify_(self) -> None:
        self.check(all(dtype_of(x).size >= 4 for x in self.args), "cast keys to 32 bits first")


class AssociativeScanOp(OrderedOp):
    """Element i along `axis` combines the elements 0 to i. With `totals`, only each block's last.

    The combiner's values are numbered: the earlier element's parts, the later one's, and then one
    for each of `steps`. Those that it `gives` are the parts of the result.
    """

    name = "tensor.associative_scan"
    syntax = "$args along $axis by $steps gives $gives{ block $block}{ totals$totals}"
    steps = Prop(many(STEP))
    gives = Prop(INTS)
    totals = Prop(FLAG, False)

    @property
    def kept(self) -> range | None:
        self.check(self.block or not self.totals, "only blocks have totals")
        return range(self.block - 1, self.block) if self.totals else None

    def combine(self, algebra: Algebra, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        known = [*earlier, *later]
        for op, numbers, value in self.steps:
            args = [known[number] for number in numbers]
            if op not in BY_NAME:
                known.append(algebra.apply(op, *args))
            elif args:
                known.append(algebra.cast(args[0], BY_NAME[op]))
            else:
                known.append(algebra.constant(value, BY_NAME[op]))
        return [known[number] for number in self.gives]

    def verify_(self) -> None:
        dtypes = [*map(dtype_of, self.args)]
        uses = [*(step.args for step in self.steps), self.gives]
        for count, numbers in enumerate(uses, 2 * len(dtypes)):
            self.check(all(0 <= n < count for n in numbers), "uses a value before it is made")
        types = Algebra(lambda op, *args: result_dtype(op, args), *[lambda _, dtype: dtype] * 2)
        self.check(self.combine(types, dtypes, dtypes) == dtypes, "its combiner changes the types")


OPS: list[type[Op]] = [SortOp, AssociativeScanOp]
