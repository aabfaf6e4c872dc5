"""nvFuser's `schedule` module: which kind of fusion this is, and asking for its own scheduler.

fuser's automatic schedulers take any fusion. The kinds serve scripts that check for one.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuser.nvfuser.errors import DefinitionError
from fuser.nvfuser.fusion import Fusion
from fuser.nvfuser.record import Value
from fuser.tracing import leaves
from fuser.tracing.session import where


class SchedulerType(enum.Enum):
    """The kinds of fusion that nvFuser has schedulers for. The last three never occur here."""

    none = "none"
    pointwise = "pointwise"
    transpose = "transpose"
    reduction = "reduction"
    inner_persistent = "inner_persistent"
    outer_persistent = "outer_persistent"
    inner_outer_persistent = "inner_outer_persistent"
    matmul = "matmul"
    no_op = "no_op"
    expr_eval = "expr_eval"
    resize = "resize"


# Scripts list the members through this attribute of nvFuser's bindings.
setattr(SchedulerType, "__entries", {kind.name: (kind, None) for kind in SchedulerType})


@dataclass(frozen=True)
class HeuristicParams:
    """Passing this to `manual_execute` asks for an automatic schedule."""

    scheduler_type: SchedulerType


def _kind(fusion: Fusion) -> SchedulerType:
    statements = fusion.record.statements
    names = {statement.name for statement in statements}
    if fusion.multiplies:
        return SchedulerType.matmul
    reductions = [x for x in fusion.vals() if any(x.reduced)]
    if not reductions:
        return SchedulerType.transpose if "permute" in names else SchedulerType.pointwise
    if not _uses_a_reduction_at_full_size(fusion, set(reductions)):
        return SchedulerType.reduction
    inner = {x.reduced[-1] for x in reductions}
    if len(inner) == 2:
        return SchedulerType.inner_outer_persistent
    return SchedulerType.inner_persistent if inner == {True} else SchedulerType.outer_persistent


def _uses_a_reduction_at_full_size(fusion: Fusion, reduced: set[Value]) -> bool:
    rank = max(len(x.reduced) for x in reduced)
    for statement in fusion.record.statements:
        if not reduced.isdisjoint(statement.reads):
            if any(x.ndim == rank and x not in reduced for x in statement.reads):
                return True
            reduced.update(leaves(statement.results))
    return False


def find_compatible_schedulers(fusion: Fusion, inputs: Sequence[Any]) -> list[SchedulerType]:
    return [_kind(fusion)]


def can_schedule(
    fusion: Fusion, scheduler_type: SchedulerType, inputs: Sequence[Any]
) -> tuple[bool, str]:
    """Whether the fusion is of this kind; and if not, why."""
    if (kind := _kind(fusion)) is scheduler_type:
        return True, ""
    has_no_reference = (scheduler_type, kind) == (SchedulerType.pointwise, SchedulerType.reduction)
    reason = "cannot find reference tensor" if has_no_reference else f"it is for {kind.name}"
    return False, f"Scheduler _{scheduler_type.name}_ ***rejected*** because : {reason}"


def schedule(fusion: Fusion, scheduler_type: SchedulerType, inputs: Any) -> HeuristicParams:
    """Has `manual_execute` schedule the fusion automatically, if it is of that kind."""
    fits, reason = can_schedule(fusion, scheduler_type, inputs)
    if not fits:
        raise DefinitionError(reason, where())
    fusion.is_automatic = True
    return HeuristicParams(scheduler_type)
