"""Schedules matmuls and their epilogue: on the tensor cores, or in shared-memory tiles."""

from __future__ import annotations

from fuser.dialects.errors import ScheduleError, warn
from fuser.dialects.kernel.control import size_of
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.matmul import hopper, tiled, warps
from fuser.passes.iterdomain.schedulers.matmul.heuristic import choose
from fuser.passes.iterdomain.schedulers.matmul.options import MatmulOptions
from fuser.passes.iterdomain.schedulers.matmul.problem import Problem, accepts, depth

__all__ = ["MatmulSchedule", "accepts"]


class MatmulSchedule(MatmulOptions):
    """A ready plan for `fuser.jit(fn, schedule=...)`. The heuristic fills in what is left out."""

    def __call__(self, schedule: Schedule) -> None:
        problem = Problem(schedule, self.instruction, self.tf32)
        if (self.split_k or 1) > 1 and len(problem.products) > 1:
            lengths = " and ".join(str(size_of(depth(stage))) for stage in problem.products)
            raise ScheduleError(
                f"MatmulSchedule: split_k needs one K, and these matmuls have {lengths}"
            )
        if (self.split_k or 1) > 1 and not problem.may_split:
            raise ScheduleError("MatmulSchedule: split_k does not work with groups or block scales")
        if problem.instruction is None:
            self._warn_of(
                ("tile", "stages", "cluster", "store", "instruction"),
                problem,
                "tensor cores. Those need operands that are arguments of 8 or 16 bits; compute "
                "an operand in a call of its own, or leave out the schedule",
            )
            tiled.apply(problem, self)
        elif problem.instruction.queue:
            hopper.apply(problem, choose(problem, self))
        else:
            self._warn_of(("cluster", "store"), problem, "wgmma, which only sm_90 has")
            warps.apply(problem, self)

    def _warn_of(self, fields: tuple[str, ...], problem: Problem, needed: str) -> None:
        if ignored := [name for name in fields if getattr(self, name) is not None]:
            reason = f"had no effect, since this matmul does not run on {needed}"
            warn(f"MatmulSchedule: {', '.join(ignored)} {reason}", problem.products[0].where)
