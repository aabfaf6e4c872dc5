"""TMA and warp specialisation in schedules that are written by hand."""

import numpy as np
import pytest
from support import check, randn

import fuser


@pytest.mark.parametrize("specialized", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_rows_through_a_ring(rows, specialized):
    def plan(s):
        ring = s.inputs[0].cache_after("shared", via="tma")
        ring.circular_buffer(4, warp_specialized=specialized)
        s.outputs[0].parallelize(1, "TIDx")
        s.inline_at(s.outputs[0], 1)

    lowered = check(lambda x: x + 1, randn(rows, 128), schedule=plan)
    assert "cp.async.bulk.tensor" in lowered.cuda


@pytest.mark.parametrize("specialized", [False, True])
def test_a_reduction_over_ragged_tiles(specialized):
    def plan(s):
        ring = s.inputs[0].cache_after("shared", via="tma")
        total = s.reductions[0]
        total.split(1, 128).parallelize(0, "BIDx").parallelize(2, "TIDx")
        s.transform_like(total)
        s.parallelize_like(total)
        ring.circular_buffer(3, warp_specialized=specialized)
        s.inline_at(total, 2)

    check(lambda x: x.max(1), randn(3, 1000) - 9, schedule=plan)


def tile(stage):
    stage.split(1, 32).split(0, 8).reorder([0, 2, 1, 3])
    return stage.parallelize(0, "BIDx")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tiles_in_and_out(dtype):
    def plan(s):
        out = s.outputs[0]
        source = s.inputs[0].cache_after("shared", via="tma")
        result = out.cache_before("shared", via="tma")
        for stage in (source, result, out):
            tile(stage)
        result.parallelize(2, "TIDy").parallelize(3, "TIDx")
        out.parallelize(2, "bulk").parallelize(3, "bulk")
        s.inline_at(out, 2)

    lowered = check(lambda x: x * 2, randn(21, 112, dtype=dtype)[2:, 8:], schedule=plan)
    assert "bulk_group" in lowered.cuda


def test_a_tile_reaches_past_an_axis_of_size_one():
    def plan(s):
        tile(s.inputs[0].cache_after("shared", via="tma"))
        tile(s.outputs[0]).parallelize(2, "TIDy").parallelize(3, "TIDx")
        s.inline_at(s.outputs[0], 2)

    check(lambda x: x + 1, randn(1, 40), schedule=plan)


def test_padding_is_filled_by_tma():
    def plan(s):
        (padded,) = s.cache_reads(s.outputs, s.outputs[0].reads, "shared")
        padded.via = "tma"
        tile(padded)
        tile(s.outputs[0]).parallelize(2, "TIDy").parallelize(3, "TIDx")
        s.inline_at(s.outputs[0], 2)

    check(lambda x: np.pad(x, [(3, 2), (4, 9)]) + 1, randn(10, 40), schedule=plan)


def test_rows_that_tma_cannot_address_are_refused():
    def plan(s):
        s.inputs[0].cache_after("shared", via="tma")
        s.outputs[0].parallelize(1, "TIDx")

    with pytest.raises(fuser.ScheduleError, match="132 bytes"):
        check(lambda x: x + 1, randn(4, 33), schedule=plan)


def draw(seed):
    """A function, its arguments, and a plan that tiles it and moves its arrays by TMA."""
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    shape, dtype = (
        (int(random.integers(1, 40)), 8 * int(random.integers(1, 30))),
        one_of("f4", "f2"),
    )
    rows, columns = one_of(1, 2, 4), one_of(32, 64, 128)
    stages, specialized, depth = one_of(1, 2, 3), one_of(False, True), one_of(1, 2, 2)
    outer, stored = one_of("serial", "BIDx", "unswitch"), one_of(False, True)
    fn = one_of(lambda x, v: x * v, lambda x, v: x.copy(), lambda x, v: x.max(1))

    def plan(s):
        last = (s.reductions or s.outputs)[0]
        rings = [x.cache_after("shared", via="tma") for x in s.inputs if s.consumers(x)]
        out = last if stored and not s.reductions else None
        if out:
            last = out.cache_before("shared", via="tma")
        last.split(1, columns).split(0, rows).reorder([0, 2, 1, 3])
        s.transform_like(last)
        last.parallelize(0, outer)
        s.parallelize_like(last)
        last.parallelize(2, "TIDy").parallelize(3, "TIDx")
        if s.reductions:
            s.parallelize_like(last, s.outputs)
        if stages > 1 and (depth, outer) != (1, "BIDx"):
            rings[0].circular_buffer(stages, warp_specialized=specialized)
        s.inline_at(last, depth)

    return fn, [randn(*shape, dtype=dtype), randn(shape[1], dtype=dtype)], plan


def test_random_tilings(examples):
    for seed in examples(6):
        fn, args, plan = draw(seed)
        check(fn, *args, schedule=plan)
