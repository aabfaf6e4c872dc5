"""Kernel ops that give a kernel its structure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation
from xdsl.parser import Parser

from fuser.dialects.dtypes import BOOL
from fuser.dialects.errors import IRError, ScheduleError
from fuser.dialects.fields import (
    CONDITION,
    COUNT,
    DECLARATION,
    EXPR,
    EXPRS,
    FLAG,
    INT,
    INTS,
    TEXT,
    Kind,
    one_of,
)
from fuser.dialects.index import (
    Expr,
    Var,
    all_of,
    equal,
    evaluate,
    flatten,
    is_size,
    loop_var,
    product,
)
from fuser.dialects.index.parse import declare
from fuser.dialects.navigation import ancestors
from fuser.dialects.op import Body, Op, Operand, Prop, where_of
from fuser.dialects.target import MAX_BLOCK, MAX_CLUSTER, MAX_THREADS
from fuser.dialects.tensor.host import Function

LOOP_KINDS = ("serial", "unroll", "vectorize", "unswitch", "bulk", "mma", "matrix")


@dataclass(frozen=True)
class Launch:
    """`grid` counts clusters, each of `cluster` blocks, each of `block` threads; x comes first.

    It declares `bid.x`, `bid.y`, `bid.z` (the cluster in the grid), `rank` (the block in its
    cluster) and `tid.x`, `tid.y`, `tid.z`. CUDA's `blockIdx.x` is `bid.x * cluster + rank`.
    """

    grid: tuple[Expr, ...]
    block: tuple[int, ...]
    cluster: int = 1

    @property
    def bids(self) -> tuple[Var, ...]:
        return tuple(loop_var(f"bid.{d}", n) for d, n in zip("xyz", self.grid, strict=True))

    @property
    def tids(self) -> tuple[Var, ...]:
        return tuple(loop_var(f"tid.{d}", n) for d, n in zip("xyz", self.block, strict=True))

    @property
    def rank(self) -> Var:
        return loop_var("rank", self.cluster)

    @property
    def vars(self) -> tuple[Var, ...]:
        return (*self.bids, self.rank, *self.tids)

    @property
    def threads(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]

    @property
    def thread(self) -> Expr:
        """A thread's number in its block. Each 32 in a row are a warp."""
        return position(self.tids[::-1])

    @property
    def first_thread(self) -> Expr:
        """The condition that holds only in thread 0 of each block."""
        return all_of(equal(v, 0) for v in self.tids if v.hi)

    def __str__(self) -> str:
        cluster = f" cluster {self.cluster}" if self.cluster > 1 else ""
        return f"grid {list(self.grid)} block {list(self.block)}{cluster}"


def extent_of(v: Var) -> Expr:
    assert v.extent is not None
    return v.extent


def size_of(variables: Iterable[Var]) -> Expr:
    """How many points `variables` span."""
    return product(map(extent_of, variables))


def position(variables: Sequence[Var]) -> Expr:
    """The row-major number of a point among all values of `variables`."""
    used = [v for v in variables if v.hi]
    return flatten(used, [extent_of(v) for v in used])


def _parse_launch(parser: Parser) -> Launch:
    parser.parse_keyword("grid")
    grid = EXPRS.parse(parser)
    parser.parse_keyword("block")
    block = INTS.parse(parser)
    cluster = INT.parse(parser) if parser.parse_optional_keyword("cluster") else 1
    if len(grid) != 3 or len(block) != 3 or min(*block, cluster, *(n.hi for n in grid)) < 1:
        parser.raise_error("a grid and a block each have three positive sizes")
    launch = Launch(grid, block, cluster)
    for variable in launch.vars:
        declare(parser, variable)
    return launch


def _is_launch(launch: object) -> bool:
    if not isinstance(launch, Launch) or (len(launch.grid), len(launch.block)) != (3, 3):
        return False
    return min(*launch.block, launch.cluster, *(n.hi for n in launch.grid)) > 0


class FuncOp(Function):
    """A kernel. In a `cooperative` one all blocks run at once.

    `resident` blocks must fit on a multiprocessor together, which limits the registers of each.
    With 0, NVRTC weighs registers against occupancy itself.
    """

    name = "kernel.func"
    syntax = "$sym_name$arguments $launch{ cooperative$cooperative}{ resident $resident} $body"
    launch = Prop(Kind(_parse_launch).limited(_is_launch, "a Launch with positive sizes"))
    cooperative = Prop(FLAG, False)
    resident = Prop(COUNT, 0)

    @staticmethod
    def around(op: Operation) -> FuncOp:
        """The kernel that holds `op`."""
        outer = op.parent_op()
        while outer is not None and not isinstance(outer, FuncOp):
            outer = outer.parent_op()
        if outer is None:
            raise IRError(f"{op.name} belongs in kernel.func", where_of(op))
        return outer

    def declares(self) -> Iterator[Var]:
        return iter(self.launch.vars)

    def verify_(self) -> None:
        super().verify_()
        launch = self.launch
        fits = all(size <= most for size, most in zip(launch.block, MAX_BLOCK, strict=True))
        self.check(fits and launch.threads <= MAX_THREADS, f"block {list(launch.block)} is too big")
        self.check(launch.cluster <= MAX_CLUSTER, f"a cluster has at most {MAX_CLUSTER} blocks")


@dataclass(frozen=True)
class Requirement:
    """What a `kernel.require` says, in a form that can be kept without the IR."""

    condition: Expr
    message: str
    values: tuple[Expr, ...]
    where: str

    def check(self, symbols: Mapping[str, int]) -> None:
        if not evaluate(self.condition, symbols):
            message = self.message
            for value in self.values:
                message = message.replace("{}", str(evaluate(value, symbols)), 1)
            raise ScheduleError(message, self.where)


class RequireOp(Op):
    """A condition on symbols that the host checks before the launch, or raises ScheduleError.

    Each `{}` in the message stands for the next of `values`.
    """

    name = "kernel.require"
    syntax = "$condition else $message{ with $values}"
    condition = Prop(CONDITION)
    message = Prop(TEXT)
    values = Prop(EXPRS, ())

    @property
    def requirement(self) -> Requirement:
        return Requirement(self.condition, self.message, self.values, self.where)

    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), FuncOp), "belongs directly in kernel.func")
        self.check(all(map(is_size, self.exprs())), "can depend only on symbols")


class AssertOp(Op):
    """Ends the launch with an error if `holds` is false. On a GPU, the context is then lost."""

    name = "kernel.assert"
    syntax = "$holds else $message"
    holds = Operand("scalar")
    message = Prop(TEXT)

    def verify_(self) -> None:
        self.check(self.holds.type == BOOL.ir, "tests an i1")


class ForOp(Op):
    """Runs its body for each value of `var`, in order.

    Any `kind` but serial and unroll asks a pass to rewrite the loop. If none does, it is unrolled.
    """

    name = "kernel.for"
    syntax = "$var{ as $kind} $body"
    var = Prop(DECLARATION)
    body = Body()
    kind = Prop(one_of(LOOP_KINDS), "serial")

    @property
    def extent(self) -> Expr:
        return extent_of(self.var)

    def verify_(self) -> None:
        self.check(self.var.extent is not None, "a loop is written `i < extent`")


def loops_of_kind(op: Op, kind: str) -> list[ForOp]:
    """The loops of one kind around `op`, outermost first."""
    return [loop for loop in ancestors(op) if isinstance(loop, ForOp) and loop.kind == kind][::-1]


class IfOp(Op):
    """Runs `then` in the threads where the condition holds, and `otherwise` in the rest."""

    name = "kernel.if"
    syntax = "$condition $then{ else $otherwise}"
    condition = Prop(CONDITION)
    then = Body()
    otherwise = Body()


class LetOp(Op):
    """Names an index, so that it is computed once."""

    name = "kernel.let"
    syntax = "$var = $value"
    var = Prop(DECLARATION)
    value = Prop(EXPR)

    def verify_(self) -> None:
        inside = self.var.lo <= self.value.lo and self.value.hi <= self.var.hi
        self.check(inside, f"`{self.value}` may leave the range of {self.var}")


OPS: list[type[Op]] = [FuncOp, RequireOp, AssertOp, ForOp, IfOp, LetOp]
