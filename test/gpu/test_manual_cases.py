"""Manual schedules that have broken other fusion compilers."""

import re

import numpy as np
import pytest
from support import check, randn

import fuser


def ones(*shape):
    return np.ones(shape, np.float32)


def guards(lowered):
    return re.findall(r"kernel\.if (.*) \{", lowered.ir("kernel"))


def total(x):
    return x.sum()


# Uneven splits.


@pytest.mark.parametrize(("first", "second", "guarded"), [(5, 3, True), (4, 2, False)])
def test_the_input_of_each_uneven_split_is_guarded(first, second, guarded):
    def plan(s):
        s.outputs[0].split(0, first).split(1, second)

    lowered = check(total, np.arange(24, dtype=np.float32), schedule=plan)
    assert bool(guards(lowered)) == guarded


def test_an_uneven_split_under_a_merge():
    def plan(s):
        s.outputs[0].split(0, 5).merge(1).split(1, 3)

    check(total, np.arange(48, dtype=np.float32).reshape(24, 2), schedule=plan)


def test_an_axis_of_extent_one_is_split_again():
    def plan(s):
        s.outputs[0].split(0, 8).split(0, 2)

    check(total, ones(5), schedule=plan)


def test_a_consumer_splits_a_shared_tile_unevenly():
    def plan(s):
        y = s.outputs[0].split(1, 4).split(0, 2).reorder([0, 2, 1, 3])
        s.transform_like(y)
        s["t"].set_memory("shared")
        s.inline_at(y, 2)
        y.split(-1, 3)

    lowered = check(lambda x: fuser.tag(x + 1, "t") + 1, randn(13, 17), schedule=plan)
    assert "[8], f32, shared" in lowered.ir("kernel")


def eight_vectorised_parts(s):
    s.outputs[0].split(0, 8, inner=False).split(1, 4).parallelize(-1, "vectorize")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_vectorised_split_must_be_even(device, dynamic):
    check(lambda x: +x, randn(32), schedule=eight_vectorised_parts, dynamic=dynamic)
    copy = fuser.jit(lambda x: +x, schedule=eight_vectorised_parts, dynamic=dynamic, device=device)
    with pytest.raises(
        fuser.ScheduleError, match=r"vectorisation .* split .* extent 1 .* factor 4"
    ):
        copy(randn(8))


def test_a_split_that_is_checked_at_launch_has_no_guard(device):
    def plan(s):
        s.outputs[0].split(0, 3).parallelize(1, "vectorize")

    lowered = check(np.negative, randn(33), schedule=plan, dynamic=True)
    assert "kernel.require" in lowered.ir("kernel")
    assert not guards(lowered)


def test_an_automatic_schedule_never_refuses():
    def layer_norm(x):
        h = x.astype(np.float32)
        centred = h - h.mean((1, 2), keepdims=True)
        return (centred / np.sqrt(h.var((1, 2), keepdims=True) + 1e-5)).astype(x.dtype)

    check(layer_norm, randn(17, 10, 10, dtype=np.float16), reduction=100)


# Unswitch under a remainder.


def unswitched(s):
    s.outputs[0].split(1, 4).merge(0).split(0, 4).split(0, 1).parallelize(1, "unswitch")


def test_the_last_step_of_a_tile_is_not_its_largest(device):
    assert fuser.jit(total, schedule=unswitched, device=device)(ones(4, 10)) == 40


def test_tiles_away_from_the_end_of_a_row_run_without_guards():
    lowered = check(total, ones(8, 1001), schedule=unswitched)
    test, fast = re.search(r"(?s)kernel\.if ([^\n]*) \{(.*?)\} else", lowered.ir("kernel")).groups()
    assert "kernel.if" not in fast
    assert re.fullmatch(r"min\(250, .* \+ 3\) < 250", test)


# Ownership and cp.async.


def staged_add(s):
    xs = s.inputs[0].cache_after("shared", via="cp.async")
    vs = s.inputs[1].cache_after("shared", via="cp.async")
    for stage in (xs, s.outputs[0]):
        stage.split(0, 2).parallelize(-1, "TIDx").parallelize(-2, "TIDy")
    vs.parallelize(0, "TIDx")
    s.inline_most()


def test_ownership_of_a_copy_is_a_branch():
    lowered = check(np.add, randn(64, 96), randn(96), schedule=staged_add)
    assert re.search(
        r"kernel\.if tid\.y == 0 \{\s+kernel\.cp_async [^\n]*\]\n", lowered.ir("kernel")
    )


def test_a_ragged_tile_is_filled_with_zeros():
    def plan(s):
        xs = s.inputs[0].cache_after("shared", via="cp.async")
        y = s.outputs[0].split(1, 32).parallelize(0, "BIDx").parallelize(2, "TIDx")
        s.transform_like(y)
        s.parallelize_like(y, [xs])
        s.inline_most()

    lowered = check(lambda x: x.sum(1), randn(33, 48), schedule=plan, reduction=48)
    assert re.search(r"kernel\.cp_async .* if .*", lowered.ir("kernel"))


# Other reports.


def test_a_producer_lacks_an_axis_that_is_merged_into_a_shared_loop():
    def plan(s):
        s.inputs[0].cache_after()
        y = s.outputs[0].merge(0).split(0, 8, inner=False)
        s.transform_like(y)
        s.inline_at(y, 1)

    check(lambda v, a: v[:, None] + a, randn(32), randn(32, 2), schedule=plan)


def test_a_vector_axis_is_only_unrolled_where_it_is_not_innermost():
    def plan(s):
        s.inputs[0].cache_after("shared")
        y = s.outputs[0].split(0, 4)
        s.transform_like(y)
        s.parallelize_like(y.parallelize(1, "vectorize"))

    check(lambda x: x[:, 0] + x[:, 2], randn(8, 3), schedule=plan)


def test_dead_shared_buffers_are_reused_within_a_loop():
    def chain(x):
        for name in "abcd":
            x = fuser.tag(x[:, ::-1] + 1, name)
        return x * 2

    def plan(s):
        for stage in (*(s[name].set_memory("shared") for name in "abcd"), s.outputs[0]):
            stage.parallelize(1, "TIDx")
        s.inline_most()

    (kernel,) = check(chain, randn(3, 256), schedule=plan).kernels
    assert kernel.shared <= 2 * 256 * 4


def test_idle_threads_leave_the_accumulator_alone(device):
    def rows(x):
        return fuser.tag(fuser.tag(x + 1, "t").sum(1), "sum") + 1

    def plan(s):
        s["sum"].split(1, 32).parallelize(-1, "TIDx").parallelize(0, "unswitch")
        s.transform_like(s["sum"])
        s.parallelize_like(s["sum"])
        s["t"].set_memory("shared")
        s["sum"].set_memory("shared")
        s.inline_most()

    assert fuser.jit(rows, schedule=plan, device=device)(ones(4, 5)).tolist() == [11] * 4


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: x.sum(0)], ids=["add", "sum"])
def test_a_circular_buffer_may_be_deeper_than_its_loop_is_long(device, fn, dynamic):
    def plan(s):
        xs = s.inputs[0].cache_after("shared", via="cp.async").circular_buffer(4)
        for stage in (xs, s.outputs[0]):
            stage.split(1, 128).reorder([1, 0, 2]).parallelize(0, "BIDx").parallelize(2, "TIDx")
        s.inline_most()

    fused = fuser.jit(fn, schedule=plan, dynamic=dynamic, device=device)
    for n in range(1, 6):
        x = np.arange(n * 128, dtype=np.float32).reshape(n, 128)
        np.testing.assert_array_equal(fused(x), fn(x))
    assert "kernel.wait copy pending 2" in fused.lower(x).ir("kernel")


@pytest.mark.parametrize("kind", ["BIDx", "cluster"])
def test_a_circular_buffer_does_not_run_ahead_of_an_exchange(kind):
    def plan(s):
        s.parallelize_like(s["t"].parallelize(1, kind).circular_buffer(2))
        s.inline_most()

    fused = fuser.jit(lambda x: fuser.tag(x - x.sum(1, keepdims=True), "t") * 2, schedule=plan)
    with pytest.raises(fuser.ScheduleError, match="`t` cannot be a circular buffer: threads work"):
        fused.lower(randn(8, 4))


def max_and_sum(x):
    return x.max(0), x.sum(0)


def rows_on_blocks(s):
    for stage in s.outputs:
        stage.parallelize(0, "BIDx").parallelize(1, "TIDx")


def test_two_grid_reductions_have_their_own_workspaces(device):
    fused = fuser.jit(max_and_sum, schedule=rows_on_blocks, device=device)
    for seed in range(100 if device == "cuda" else 3):
        x = np.rint(randn(9, 40, seed=seed) * 9)
        np.testing.assert_array_equal(fused(x), max_and_sum(x))


@pytest.mark.needs_gpu
def test_grid_reductions_on_two_streams_and_in_a_graph():
    torch = pytest.importorskip("torch")
    fused = fuser.jit(max_and_sum, schedule=rows_on_blocks)
    xs = [torch.randint(-9, 9, (2000, 64), device="cuda").float() for _ in range(2)]
    streams, runs = [torch.cuda.Stream() for _ in xs], []
    torch.cuda.synchronize()
    for _ in range(100):
        for x, stream in zip(xs, streams, strict=True):
            with torch.cuda.stream(stream):
                runs.append((x, fused(x)))
    torch.cuda.synchronize()
    for x, results in runs:
        torch.testing.assert_close(results, (x.amax(0), x.sum(0)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fused(x)
    for _ in range(3):
        x.add_(1)
        graph.replay()
        torch.testing.assert_close(results, (x.amax(0), x.sum(0)))


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_a_maximum_of_a_value_and_its_negation(dtype):
    """The ptxas of CUDA 13.0 would drop the negation from a three-way maximum."""

    def extremes(x, y):
        size = np.where(x > -x, x, -x)
        by_where = np.where(size > y, size, y)
        return np.maximum(np.maximum(x, -x), y), np.minimum(y, np.minimum(x * -1, x)), by_where

    x = np.arange(-16, 16, dtype=dtype)
    lowered = check(extremes, x, x % 5, schedule=lambda s: None)
    assert "fuser_opaque" in lowered.cuda


# The simulator catches a pipeline that lacks a pass.


def lacking(name, fn, plan):
    pipeline = fuser.Pipeline.default().without(name)
    return fuser.jit(fn, schedule=plan, pipeline=pipeline, device="sim")


def test_without_barriers_there_is_a_race():
    with pytest.raises(fuser.SanitizerError, match="race"):
        lacking("insert-syncs", np.add, staged_add)(randn(64, 96), randn(96))


def test_without_guards_a_read_is_out_of_bounds():
    with pytest.raises(fuser.SanitizerError, match="out of bounds"):
        lacking("insert-predicates", total, unswitched)(ones(4, 10))


def test_without_owners_there_is_a_race():
    with pytest.raises(fuser.SanitizerError, match=r"race|before"):
        lacking("insert-predicates", np.add, staged_add)(randn(64, 96), randn(96))


# Refusals name the stage, the axis and the remedy.


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda s: s["t"].split(2, 4), r'"t": has no axis 2; use 0 to 1'),
        (
            lambda s: s["t"].parallelize(0, "TIDx").parallelize(1, "TIDx"),
            r'"t", axis 1 .* cannot be bound to TIDx, as axis 0 is; merge',
        ),
        (
            lambda s: [s["t"].parallelize(0, "TIDx"), s.inline_most()],
            r'"t", axis 0 .* in another thread; .*set_memory\("shared"\)',
        ),
        (
            lambda s: s["t"].parallelize(0, "TIDy").parallelize(1, "TIDx"),
            r'"t", axis . .* 1024 is the most; split it',
        ),
        (lambda s: s["t"].set_memory("shared"), r'"t", axis . .* bytes of shared memory.*; split'),
    ],
)
def test_a_bad_schedule_is_refused(plan, message):
    fused = fuser.jit(lambda x: fuser.tag(x + 1, "t")[::-1] * 2, schedule=plan)
    with pytest.raises(fuser.ScheduleError, match=message):
        fused.lower(randn(256, 256))
