"""Schedules products whose results are reduced or multiplied again, without storing those."""

from __future__ import annotations

from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.chain.arrange import Arrangement
from fuser.passes.iterdomain.schedulers.chain.plan import Planner
from fuser.passes.iterdomain.schedulers.chain.problem import Chain, NoChain
from fuser.passes.iterdomain.schedulers.chain.stream import Stream
from fuser.passes.iterdomain.schedulers.chain.terms import Terms
from fuser.passes.iterdomain.schedulers.knobs import Knobs


def objection(schedule: Schedule) -> str:
    """Why the fusion is no chain that fits the device, or ""."""
    try:
        Planner(Terms(Chain(schedule)), Knobs()).choose()
    except NoChain as refusal:
        return refusal.message
    return ""


def schedule_chain(schedule: Schedule, knobs: Knobs) -> Stream | None:
    """Schedules a chain, if this is one, but for its `summaries` and `merging` stages."""
    try:
        found = Terms(Chain(schedule))
        plan = Planner(found, knobs).choose()
    except NoChain:
        return None
    stream = Stream(found, plan.tile, plan.parts)
    Arrangement(stream, plan).apply()
    return stream
