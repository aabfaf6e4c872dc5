"""Schedules matmuls and their epilogue: on Hopper's tensor cores, or in shared-memory tiles."""

from __future__ import annotations

from fuser.dialects.errors import ScheduleError, warn
from fuser.dialects.kernel.control import size_of
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.matmul import hopper, tiled
from fuser.passes.iterdomain.schedulers.matmul.heuristic import choose
from fuser.passes.iterdomain.schedulers.matmul.options import MatmulSchedule
from fuser.passes.iterdomain.schedulers.matmul.problem import Problem, accepts, depth

__all__ = ["MatmulSchedule", "accepts", "schedule_matmul"]

_FOR_TENSOR_CORES = ("tile", "stages", "cluster", "store")


def schedule_matmul(schedule: Schedule, options: MatmulSchedule | None = None) -> None:
    problem, options = Problem(schedule), options or MatmulSchedule()
    if (options.split_k or 1) > 1 and len(problem.products) > 1:
        lengths = " and ".join(str(size_of(depth(stage))) for stage in problem.products)
        raise ScheduleError(
            f"MatmulSchedule: split_k needs one K, and these matmuls have {lengths}"
        )
    if problem.suits_wgmma:
        hopper.apply(problem, choose(problem, options))
    else:
        if ignored := [name for name in _FOR_TENSOR_CORES if getattr(options, name) is not None]:
            warn(
                f"MatmulSchedule: {', '.join(ignored)} had no effect, since this matmul does not "
                "run on tensor cores. Those need sm_90, and operands that are float16 or bfloat16 "
                "arguments; compute an operand in a call of its own, or leave out the schedule",
                problem.products[0].where,
            )
        tiled.apply(problem, options)
