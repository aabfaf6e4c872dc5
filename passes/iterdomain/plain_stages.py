"""Computes the stages that reduce nothing inside their consumers."""

from __future__ import annotations

from fuser.dialects.index import TRUE, all_of, bounded
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.values import Value


def inline_plain_stages(schedule: Schedule) -> bool:
    """Computes each stage that reduces nothing inside its consumers. Says if there was any."""
    plain = [s for s in schedule.stages if s.values and len(s.keeps) == len(s.domain)]
    for stage in plain:
        for reader in schedule.consumers(stage):
            reader.rewrite(lambda v, stage=stage: _inlined(v) if v.source is stage else v)  # type: ignore[misc]
        stage.values, stage.reducers, stage.matmul = (), (), False
    for stage in schedule.stages[::-1]:
        if not stage.writes and not schedule.consumers(stage):
            schedule.stages.remove(stage)
    return bool(plain)


def _inlined(read: Value) -> Value:
    """What `read` gives, computed on the spot."""
    at, axes = dict(zip(read.stage.keeps, read.index, strict=True)), read.stage.schedule.axes

    def move(node: Value) -> Value:
        if node.op == "bind":  # Two copies of it may now be in one body.
            old = node.detail
            at[old] = new = bounded(axes.names.fresh("g"), old.lo, old.hi)
            return node.with_(detail=new)
        node = values.substituted(node, at)
        if node.op == "read":
            node = node.with_(mask=all_of([node.mask, read.mask]))
        uses_index = node.op in ("read", "index", "test")
        return node.with_(args=(*node.args, *read.binds)) if uses_index and read.binds else node

    (value,) = values.rewrite([read.stage.values[read.detail]], move)
    if read.mask is TRUE:
        return value
    return values.apply(
        "where", values.test(read.mask, read.binds), value, values.constant(0, value.dtype)
    )
