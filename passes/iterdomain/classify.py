"""Tells `segment` which fusions the automatic schedulers do in one pass over their data."""

from __future__ import annotations

from fuser.dialects.target import DEFAULT_TARGET
from fuser.dialects.tensor.host import KernelOp
from fuser.passes.iterdomain.auto_schedule import inline_plain_stages
from fuser.passes.iterdomain.schedulers import matmul
from fuser.passes.iterdomain.schedulers.rows import find_rows
from fuser.passes.tensor.lower_to_iterdomain import stages_of


def fits(kernel: KernelOp) -> bool:
    """Any kernel can be scheduled; one that does not fit takes several launches."""
    schedule = stages_of(kernel, DEFAULT_TARGET)
    inline_plain_stages(schedule)
    if any(stage.matmul for stage in schedule.stages):
        return matmul.accepts(schedule)
    if not schedule.reductions:
        return True
    rows = find_rows(schedule)
    columns = set(rows.columns)
    return all(
        stage.producers
        and columns.issuperset(stage.producers)
        and not stage.reducers
        and set(stage.domain) == set(rows.reduced)
        for stage in rows.later
    )
