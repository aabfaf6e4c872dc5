"""The runs of adjacent elements that the lanes of a vector loop touch, and how wide they move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue

from fuser.dialects.index import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    conjuncts,
    divides,
    estimate,
    evaluate,
    is_size,
    less,
    row_major,
    stride_of,
    substitute,
)
from fuser.dialects.index.walk import map_parts
from fuser.dialects.kernel.control import ForOp, IfOp
from fuser.dialects.kernel.memory import LoadOp, MemoryOp, StoreOp, written_by
from fuser.dialects.op import ops_in, walk
from fuser.dialects.target import WARP
from fuser.dialects.types import FULL_ALIGNMENT, array_of
from fuser.passes.kernel.common.edits import declared_in

Place = tuple[SSAValue, Expr]
"""A buffer, and an index in it."""


@dataclass(frozen=True, eq=False)
class Access:
    """A load or store in a vector loop. A *lane* is one value of that loop's variable, v.

    It runs where `guard` holds, in the `lanes` that a condition on v alone picks. If `regular`
    holds too, they touch `index`, which is `base` plus each of `offsets`. It goes `by_lane` if it
    may have to run one lane at a time: where it is not regular, or lanes differ on a load's `mask`.
    """

    op: LoadOp | StoreOp
    buffer: SSAValue
    guard: Expr
    lanes: Expr
    mask: Expr
    regular: Expr
    index: Expr
    base: Expr
    offsets: tuple[int, ...]
    by_lane: bool

    @property
    def start(self) -> Expr:
        return self.base + min(self.offsets)

    @property
    def is_run(self) -> bool:
        """Whether each lane has the element after that of the lane before."""
        steps = {offset - v for v, offset in enumerate(self.offsets)}
        return self.lanes is TRUE and len(steps) == 1


@dataclass(frozen=True)
class Window:
    """Loads, or stores, that together touch all `size` elements from `start` on."""

    accesses: Sequence[Access]
    start: Expr
    size: int


def accesses_in(loop: ForOp) -> list[Access]:
    """The loads that could all run before the loop, and the stores that could all run after it."""
    v, inner, written = loop.var, declared_in(loop.body), written_by(loop)

    def visit(block: Block, guard: Expr) -> Iterator[Access]:
        for op in ops_in(block):
            if isinstance(op, IfOp) and op.condition.vars.isdisjoint({v, *inner}):
                yield from visit(op.then, all_of([guard, op.condition]))
            if not isinstance(op, LoadOp | StoreOp) or "peer" in op.properties:
                continue
            if loop.is_ancestor(op.buffer.owner) or any(e.vars & inner for e in op.exprs()):
                continue
            if access := _access(op, v, guard, op.buffer not in written):
                yield access

    found, ops = list(visit(loop.body, TRUE)), walk(loop, MemoryOp)
    for buffer in written:
        own = [access for access in found if access.buffer is buffer]
        if len(own) != sum(buffer in op.operands for op in ops) or _is_carried(own):
            found = [access for access in found if access.buffer is not buffer]
    return found


def _access(op: LoadOp | StoreOp, v: Var, guard: Expr, only_read: bool) -> Access | None:
    parts = conjuncts(op.mask) if isinstance(op, LoadOp) else ()
    lanes = all_of(part for part in parts if only_read and part.vars == {v})
    mask = all_of(part for part in parts if not only_read or part.vars != {v})
    index, regular = _unwrapped(op.index, v) if only_read else (op.index, TRUE)
    first = substitute(index, {v: ZERO})
    base = first - dict(first.terms).get(ONE, 0)
    active = [point for lane in range(v.hi + 1) if evaluate(lanes, point := {v.name: lane})]
    if not active or not (offset := index - base).vars <= {v}:
        return None
    offsets = tuple(int(evaluate(offset, point)) for point in active)
    by_lane = v in mask.vars or regular is not TRUE
    return Access(op, op.buffer, guard, lanes, mask, regular, index, base, offsets, by_lane)


def _unwrapped(index: Expr, v: Var) -> tuple[Expr, Expr]:
    """An index, given that its lanes have one quotient in each `(x + v) // n`; and that test.

    It is worth a branch only if n is so large that in most warps all threads pass.
    """
    tests = []

    def visit(e: Expr) -> Expr:
        if v not in e.vars or e is v:
            return e
        if e.op in ("floordiv", "mod"):
            x, n = e.args[0] - v, e.args[1]
            if v not in x.vars and is_size(n) and estimate(n) >= 2 * WARP * (v.hi + 1):
                tests.append(less(x % n + v.hi, n))
                unwrapped: Expr = x % n + v if e.op == "mod" else x // n
                return unwrapped
        return map_parts(e, visit)

    return (index, TRUE) if stride_of(index, v) is not None else (visit(index), all_of(tests))


def _is_carried(accesses: Sequence[Access]) -> bool:
    """Whether an element may be touched again after it has been stored."""
    stored: set[int] = set()
    for offsets in zip(*(access.offsets for access in accesses), strict=True):
        for access, offset in zip(accesses, offsets, strict=True):
            if offset in stored:
                return True
            if isinstance(access.op, StoreOp):
                stored.add(offset)
    return len({access.base for access in accesses}) > 1


def windows_of(accesses: Sequence[Access]) -> Iterator[Window]:
    """Accesses that interleave share a window: `x[2 * v]` and `x[2 * v + 1]` leave no gap."""
    groups: dict[object, list[Access]] = {}
    for a in accesses:
        groups.setdefault((a.buffer, a.base, a.guard, a.regular, a.mask, type(a.op)), []).append(a)
    for group in groups.values():
        clusters: list[list[Access]] = []
        for access in sorted(group, key=lambda a: min(a.offsets)):
            if not clusters or min(access.offsets) > max(max(a.offsets) for a in clusters[-1]):
                clusters.append([])
            clusters[-1].append(access)
        for cluster in clusters:
            yield from _windows(cluster)


def _windows(cluster: Sequence[Access]) -> Iterator[Window]:
    """A lane that goes by itself fills its element as it likes, so no other may use that one."""
    offsets = [offset for access in cluster for offset in access.offsets]
    size = len(set(offsets))
    if cluster[0].by_lane and size < len(offsets):
        for access in cluster if len(cluster) > 1 else ():
            yield from _windows([access])
    elif size == max(offsets) - min(offsets) + 1:
        yield Window(cluster, cluster[0].start, size)


def is_worth_shifting(window: Window, loads: int) -> bool:
    """Whether a window that takes so many loads can be read, in fewer, from the vectors around it.

    Each narrow load walks all cache lines of its warp again. Past 4 a vector, that limits speed.
    """
    op, array = window.accesses[0].op, array_of(window.accesses[0].buffer)
    vectors, rest = divmod(window.size * array.dtype.size, FULL_ALIGNMENT)
    dense = array.strides == row_major(array.shape) and array.align >= FULL_ALIGNMENT
    if array.memory != "global" or not dense or rest or loads <= 4 * vectors:
        return False
    ops = (use.operation for use in op.buffer.uses)
    return not any(isinstance(other, MemoryOp) and op.buffer in other.writes for other in ops)


def pieces(ends: Sequence[Place], count: int) -> list[tuple[int, int]]:
    """Cuts `count` elements into the widest (offset, width) that are aligned at all `ends`."""
    arrays = [array_of(buffer) for buffer, _ in ends]
    widest = min(FULL_ALIGNMENT, *(array.align for array in arrays)) // arrays[0].dtype.size
    found, at = [], 0
    while at < count:
        width = widest
        while at + width > count or not all(divides(width, start + at) for _, start in ends):
            width //= 2
        found.append((at, width))
        at += width
    return found
