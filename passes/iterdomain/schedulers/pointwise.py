"""Schedules a stage without reductions: flat, or by tiles if its operands lie in two orders."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuser.dialects.index import Var, divides, estimate
from fuser.dialects.kernel.control import size_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Loops
from fuser.passes.iterdomain.schedulers import knobs as limits
from fuser.passes.iterdomain.schedulers.accesses import (
    Access,
    memory_order,
    power_of_two,
    power_of_two_within,
    reads_of,
    widest_vector,
    writes_of,
)
from fuser.passes.iterdomain.schedulers.knobs import Knobs
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value

_BANK = 4
"""The bytes of a bank of shared memory."""


def schedule_pointwise(stage: Stage, knobs: Knobs, backwards: bool = False) -> None:
    """With `backwards`, the blocks start at the end, which an earlier launch has left in L2."""
    reads, writes = reads_of([stage]), writes_of([stage])
    order = memory_order(stage.domain, writes)
    across = [r for r in reads if len(r.axes) == len(order) and _lies_across(r, order)]
    if across and _transpose(stage, order, across, knobs):
        return
    target, size = stage.schedule.target, estimate(size_of(order))
    most = widest_vector([*reads, *writes])
    vector = max(write.width(order, most) for write in writes) if order else 1
    streams = [read for read in reads if len(read.axes) == len(order)]
    loaded = vector * sum(read.itemsize for read in streams)
    room = size // (vector * target.multiprocessors * target.threads)
    wanted = knobs.in_flight // 2 // max(loaded, vector * writes[0].itemsize)
    unroll = power_of_two_within(max(min(wanted, limits.SHORT_UNROLL, room), 1))
    threads = knobs.threads if room else knobs.threads // 2
    is_light = len(streams) <= limits.MANY_STREAMS
    if down := _sharing_axes(order, reads, writes) if room >= 2 and is_light else []:
        unroll = power_of_two_within(min(limits.SHARING_ROWS, room))
    nodes = [read.node for read in streams] if unroll > 1 else []
    for each in (*stage.schedule.cache_reads([stage], nodes, domain=stage.domain), stage):
        loops = Loops(each)
        if down:
            first, last = order.index(down[0]), order.index(down[-1])
            rest, turn = loops.split(loops.merge(down), unroll)
            rest, lane = loops.split(
                loops.merge([*order[:first], rest, *order[last + 1 :]]), vector
            )
            block, thread = loops.split(rest, threads)
        else:
            rest, lane = loops.split(loops.merge(order), vector)
            rest, thread = loops.split(rest, threads)
            block, turn = loops.split(rest, unroll)
        if backwards and block is not None:
            block = each.reverse(at := loops.position(block)).loops[at].axis
        loops.arrange((block, "BIDx"), (turn, "unroll"), (thread, "TIDx"), (lane, "vectorize"))


def _sharing_axes(order: Sequence[Var], reads: list[Access], writes: list[Access]) -> list[Var]:
    """The axes of the rows, if each column has operands that outweigh an element's own.

    A batch norm has several floats for each channel. They would take more of the L1 cache's time
    than the elements take of the memory's, unless a thread uses them for several rows.
    """
    whole = [access for access in (*reads, *writes) if len(access.axes) == len(order)]
    shared = [read for read in reads if read not in whole and order[-1] in read.axes]
    used = {axis for read in shared for axis in read.axes}
    runs = [
        list(run) for is_used, run in itertools.groupby(order, used.__contains__) if not is_used
    ]
    if not runs or sum(x.itemsize for x in shared) <= sum(x.itemsize for x in whole):
        return []
    columns = order[order.index(runs[-1][-1]) + 1 :]
    fills_lines = divides(limits.LINE // 2, size_of(columns) * min(x.itemsize for x in whole))
    return (
        runs[-1] if fills_lines and estimate(size_of(runs[-1])) >= 4 * limits.SHARING_ROWS else []
    )


def _lies_across(read: Access, order: Sequence[Var]) -> bool:
    """Whether a read is contiguous along another axis than the last of `order`."""
    fastest = min(order, key=read.stride, default=None)
    return (
        fastest is not None
        and fastest is not order[-1]
        and read.stride(fastest) == 1 < read.stride(order[-1])
    )


def _run(access: Access, order: Sequence[Var], taken: Sequence[Var]) -> list[Var]:
    """The fastest axes of `access` that are adjacent in its memory, up to one that is `taken`."""
    run: list[Var] = []
    for axis in sorted(order, key=access.stride):
        if axis in taken or (run and access.stride(axis) != estimate(size_of(run))):
            break
        run.insert(0, axis)
    return run


def _transpose(stage: Stage, order: list[Var], across: list[Access], knobs: Knobs) -> bool:
    """Stages what is read in another order through a padded shared tile, if that pays."""
    schedule, writes = stage.schedule, writes_of([stage])
    leader = max(across, key=lambda read: read.itemsize)
    columns = _run(leader, order, order[-1:])
    rows = _run(max(writes, key=lambda write: write.bytes), order, columns)
    across = [read for read in across if read.stride(columns[-1]) == 1]
    lengths = [estimate(size_of(axes)) for axes in (rows, columns)]
    if not rows or min(lengths) < limits.MIN_TRANSPOSED_SIDE:
        return False
    staged = _computed_from(stage, [read.node for read in across])
    fitting = power_of_two(limits.TRANSPOSED_BYTES / sum(node.dtype.size for node in staged)) // 2
    area = min(limits.TRANSPOSED_ELEMENTS, fitting)
    threads = min(2 * knobs.threads, area // limits.TRANSPOSED_SHARE, limits.WIDEST)
    if threads < knobs.threads // 2:
        return False
    side = power_of_two(area**0.5)
    height = min(power_of_two(lengths[0]), max(side, area // power_of_two(lengths[1])))
    width = min(power_of_two(lengths[1]), area // height)
    tiles = schedule.cache_reads([stage], staged, "shared", stage.domain)
    loads = schedule.cache_reads(tiles, [read.node for read in across], domain=stage.domain)
    along = [r for r in reads_of([stage]) if len(r.axes) == len(order)]
    early = schedule.cache_reads([stage], [r.node for r in along], domain=stage.domain)
    vector_in = min(leader.width(columns, widest_vector(across)), width)
    widest = widest_vector([*writes, *along])
    vector_out = min(max(write.width(rows, widest) for write in writes), height)
    others = [axis for axis in order if axis not in rows and axis not in columns]
    for each in (*loads, *tiles, *early, stage):
        loops, is_in = Loops(each), each in loads or each in tiles
        down, row = loops.split(loops.merge(rows), height, always=True)
        right, column = loops.split(loops.merge(columns), width, always=True)
        block = loops.merge([*others, down, right])
        if each in tiles:
            assert row is not None and column is not None
            padding = max(_BANK // each.dtypes[0].size, 1)
            each.set_layout([loops.position(row), loops.position(column)], padding)
        slow, fast = (row, column) if is_in else (column, row)
        fast, lane = loops.split(fast, vector_in if is_in else vector_out)
        turn, thread = loops.split(loops.merge([slow, fast]), threads)
        loops.arrange((block, "BIDx"), (turn, "unroll"), (thread, "TIDx"), (lane, "vectorize"))
    return True


def _computed_from(stage: Stage, reads: Sequence[Value]) -> list[Value]:
    """What the tile holds: `reads`, or what is computed from them alone if that is fewer bytes."""
    only: dict[Value, bool] = {}  # A value that is not here depends on no read at all.
    nodes = values.postorder(stage.writes)
    for node in nodes:
        if node.op in ("read", "write", "bind"):
            only[node] = node in reads
        elif sources := [only[arg] for arg in node.args if arg in only]:
            only[node] = all(sources)
    last = [a for node in nodes if only.get(node) is False for a in node.args if only.get(a)]
    last = [
        node.args[0] if node.op == "cast" and node.args[0].dtype.size < node.dtype.size else node
        for node in last
    ]
    choices = list(dict.fromkeys(last)), list(reads)
    return min(choices, key=lambda chosen: sum(v.dtype.size for v in chosen))
