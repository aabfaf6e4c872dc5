"""After `take-turns`, warpgroups issue a product that is `in_turn` one after the other.

Warpgroups that run in step all want the tensor cores at the same time, and then all want the other
units. Taking turns staggers them. Each warpgroup waits at a barrier of its own, at which the one
before it arrives. A turn lasts from the product to the next wait, so it includes the products that
are issued together with it. These barriers protect no data, so `insert-syncs` cannot derive them.

                                    kernel.if <last> { kernel.barrier only arrive id <first's> }
    kernel.for j < n {              kernel.for j < n {
                                      kernel.barrier id <own>
      product, in_turn                product
                                      kernel.barrier only arrive id <next one's>
      kernel.wait mma                 kernel.wait mma
    }                               }
                                    kernel.if <first> { kernel.barrier id <first's> }
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, equal, expr
from fuser.dialects.kernel.control import FuncOp, IfOp
from fuser.dialects.kernel.hopper import FenceOp
from fuser.dialects.kernel.sync import NAMED_BARRIERS, BarrierOp, CommitOp, WaitOp
from fuser.dialects.kernel.tiles import MmaOp
from fuser.dialects.kernel.uniformity import Uniformity
from fuser.dialects.navigation import ancestors, block_of
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.target import WARPGROUP

Turn = tuple[FenceOp, CommitOp]
"""The first and the last op of a turn."""


@dataclass(frozen=True)
class TakeTurns(ModulePass):
    name = "take-turns"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            if func.launch.threads > WARPGROUP and (turns := _turns(func)):
                _check_uniform(func, turns)
                _insert_barriers(func, turns)
        for product in walk(op, MmaOp):
            product.in_turn = False


def _turns(func: FuncOp) -> list[Turn]:
    """Each run of products that has one `in_turn`, and no wait for a product inside it."""
    turns, covered = [], set[Op]()
    for fence in walk(func, FenceOp):
        if fence.kind != "mma" or fence in covered:
            continue
        run: list[Op] = [fence]
        while isinstance(op := run[-1].next_op, Op) and not _ends_turn(op):
            run.append(op)
        commits = [op for op in run if isinstance(op, CommitOp) and op.queue == "mma"]
        if commits and any(product.in_turn for op in run for product in walk(op, MmaOp)):
            turns.append((fence, commits[-1]))
            covered.update(inner for op in run for inner in walk(op, Op))
    return turns


def _ends_turn(op: Op) -> bool:
    """A warpgroup that met the others at a barrier during its turn would wait for ever."""
    return bool(walk(op, BarrierOp)) or any(wait.queue == "mma" for wait in walk(op, WaitOp))


def _check_uniform(func: FuncOp, turns: list[Turn]) -> None:
    uniformity = Uniformity(func)
    for fence, _ in turns:
        if any(map(uniformity.diverges, ancestors(fence))):
            raise ScheduleError(
                "warpgroups can only take turns at a product that they all run equally often; "
                "leave out take_turns, or give them the same loops",
                fence.where,
            )


def _insert_barriers(func: FuncOp, turns: list[Turn]) -> None:
    groups, group = func.launch.threads // WARPGROUP, func.launch.thread // WARPGROUP
    first = max((barrier.id.hi for barrier in walk(func, BarrierOp)), default=0) + 1
    if first + groups > NAMED_BARRIERS:
        raise ScheduleError(
            f"{groups} warpgroups need {groups} barriers to take turns, and "
            f"{NAMED_BARRIERS - first} are free; leave out take_turns, or use fewer warpgroups",
            turns[0][0].where,
        )

    def barrier(owner: Expr, half: str = "") -> BarrierOp:
        return BarrierOp(half=half, id=owner + first, threads=2 * WARPGROUP)

    ops = ops_in(func.body)
    start = next(op for op in ops if op.is_ancestor(turns[0][0]))
    func.body.insert_op_before(IfOp(equal(group, groups - 1), [barrier(expr(0), "arrive")]), start)
    end = next(op for op in reversed(ops) if not isinstance(op, BarrierOp))
    func.body.insert_op_after(IfOp(equal(group, 0), [barrier(expr(0))]), end)
    for fence, commit in turns:
        block_of(fence).insert_op_before(barrier(group), fence)
        block_of(commit).insert_op_after(barrier((group + 1) % groups, "arrive"), commit)
