"""Schedules products whose results are reduced or multiplied again, without storing those."""

from __future__ import annotations

from fuser.dialects.errors import ScheduleError
from fuser.passes.iterdomain.alignment import refine_axes
from fuser.passes.iterdomain.plain_stages import inline_plain_stages
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.chain.arrange import Arrangement
from fuser.passes.iterdomain.schedulers.chain.plan import Planner
from fuser.passes.iterdomain.schedulers.chain.problem import Chain, NoChain
from fuser.passes.iterdomain.schedulers.chain.streaming import Stream
from fuser.passes.iterdomain.schedulers.chain.terms import Terms
from fuser.passes.iterdomain.schedulers.knobs import Knobs


def objection(schedule: Schedule) -> str:
    """Why the fusion is no chain that fits the device, or ""."""
    try:
        Planner(Terms(Chain(schedule)), Knobs()).choose()
    except NoChain as refusal:
        return refusal.message
    return ""


def stream(schedule: Schedule, rows: int, columns: int) -> Stream:
    """Replaces the stages of a chain by ones that walk it in tiles of `rows` by `columns`.

    A softmax becomes a running one, and masks give the walk its live range. The caller schedules
    the stages of the result, and splits their rows and columns by the same numbers.
    """
    if not all(type(side) is int and side > 0 for side in (rows, columns)):
        raise ScheduleError(f"a tile's sides are positive integers, not {rows!r} and {columns!r}")
    schedule.author = "automatic"  # No split is promised to be even.
    for argument in schedule.arguments:
        argument.domain = argument.keeps = argument.loops = ()
    inline_plain_stages(schedule)
    refine_axes(schedule)
    return Stream(Terms(Chain(schedule)), (rows, columns), summarise=False)


def schedule_chain(schedule: Schedule, knobs: Knobs) -> Stream | None:
    """Schedules a chain, if this is one, but for the stages that other launches run."""
    try:
        found = Terms(Chain(schedule))
        plan = Planner(found, knobs).choose()
    except NoChain:
        return None
    stream = Stream(found, plan.tile, plan.parts)
    Arrangement(stream, plan).apply()
    return stream
