"""Tensor ops that order or accumulate the elements along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Attribute, SSAValue
from xdsl.parser import Parser

from fuser.dialects.dtypes import BY_NAME, I64, DType, Number
from fuser.dialects.fields import COUNT, EXPR, FLAG, INT, INTS, NUMBER, WORD, Kind, many
from fuser.dialects.index import Expr, ceildiv, divides, expr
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
    """Works along `axis` of all its operands together.

    Unless `block` is 0, each block of threads takes that many elements of the axis.
    """

    args = Operands("array")
    axis = Prop(INT)
    block = Prop(COUNT, 0)

    @property
    def parts(self) -> Sequence[SSAValue]:
        """The operands that have a result each."""
        return self.args

    def length(self, given: Expr) -> Expr:
        """The results' extent along the axis, where the operands' is `given`."""
        raise NotImplementedError

    def infer(self) -> Sequence[Attribute]:
        shape = list(self.common_shape(self.args))
        self.check_axes([self.axis], len(shape))
        self.check(not self.block & (self.block - 1), "a block is a power of two")
        shape[self.axis] = self.length(shape[self.axis])
        return [Array.of(shape, dtype_of(part)).ir for part in self.parts]


class SortOp(OrderedOp):
    """Sorts upwards by the first operand, then by the next, and so on. It may `keep` the first few.

    If `block` is not 0, each run of that many elements is sorted by itself. NaN is the largest
    value, but a sort with several operands must have none. A sort that `merges` is quicker, and
    needs each block to be bitonic: to rise and then fall, or to be a rotation of such a sequence.
    """

    name = "tensor.sort"
    syntax = "$args along $axis{ block $block}{ keep $keep}{ merges$merges}"
    keep = Prop(COUNT, 0)
    merges = Prop(FLAG, False)

    def length(self, given: Expr) -> Expr:
        if not self.keep:
            return given
        self.check(self.keep <= (self.block or given.lo), "keeps more than there is")
        is_one = not self.block or self.keep <= given.lo <= given.hi <= self.block
        self.check(
            is_one or divides(self.block, given),
            "to keep a part of each block, it needs whole blocks",
        )
        return (ceildiv(given, self.block) if self.block else expr(1)) * self.keep

    def verify_(self) -> None:
        self.check(all(dtype_of(x).size >= 4 for x in self.args), "cast keys to 32 bits first")


class AssociativeScanOp(OrderedOp):
    """Element i along `axis` combines the elements 0 to i.

    The combiner's values are numbered: the earlier element's parts, the later one's, and then one
    for each of `steps`. Those that it `gives` are the parts of the result.

    With `into`, the results have that extent along the axis, and the scan starts afresh in each
    block. Its last operand is then not scanned, but says at which place each result is put. No two
    places may be equal. A result whose place is out of range is dropped, and a place that gets no
    result is undefined.
    """

    name = "tensor.associative_scan"
    syntax = "$args along $axis by $steps gives $gives{ block $block}{ into $into}"
    steps = Prop(many(STEP))
    gives = Prop(INTS)
    into = Prop[Expr | None](EXPR, None)  # type: ignore[arg-type]

    @property
    def parts(self) -> Sequence[SSAValue]:
        return self.args if self.into is None else self.args[:-1]

    def length(self, given: Expr) -> Expr:
        has_places = self.block and dtype_of(self.args[-1]) is I64
        self.check(self.into is None or has_places, "needs a block, and places that are i64")
        return given if self.into is None else self.into

    def combine(self, algebra: Algebra, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        """Runs the combiner on the parts of two elements."""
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
        dtypes = [*map(dtype_of, self.parts)]
        uses = [*(step.args for step in self.steps), self.gives]
        for count, numbers in enumerate(uses, 2 * len(dtypes)):
            self.check(all(0 <= n < count for n in numbers), "uses a value before it is made")
        types = Algebra(lambda op, *args: result_dtype(op, args), *[lambda _, dtype: dtype] * 2)
        self.check(self.combine(types, dtypes, dtypes) == dtypes, "its combiner changes the types")


OPS: list[type[Op]] = [SortOp, AssociativeScanOp]
