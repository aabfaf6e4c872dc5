"""Which stages a manual schedule sees, and how it is told of a misuse."""

import numpy as np
import pytest
from support import check, randn

import fuser
from fuser import tag


def bind(stage, *kinds):
    for axis, kind in enumerate(kinds):
        stage.parallelize(axis, kind)
    return stage


def block_per_row(stage):
    return bind(stage.split(1, 32), "BIDx", "serial", "TIDx")


def spread(s, reference):
    s.transform_like(reference)
    s.parallelize_like(reference)
    s.inline_most()


def launch(lowered):
    (kernel,) = lowered.kernels
    return kernel.grid[0], kernel.block[0]


@pytest.mark.parametrize("name", ["mean", "var", "std"])
@pytest.mark.parametrize(("columns", "dynamic"), [(64, False), (50, False), (50, True)])
def test_a_statistic_has_the_axes_of_its_operand(name, columns, dynamic):
    lowered = check(
        lambda x: getattr(x, name)(1, keepdims=dynamic),
        randn(6, columns),
        schedule=lambda s: block_per_row(s.outputs[0]),
        reduction=columns,
        dynamic=dynamic,
    )
    assert "kernel.shuffle" in lowered.ir("kernel")


def test_layer_norm_with_rfactor_that_returns_its_statistics():
    def norm(x):
        mean = tag(x.mean(1, keepdims=True), "mean")
        variance = tag(x.var(1, keepdims=True), "variance")
        return (x - mean) / np.sqrt(variance + 1e-5), mean, variance

    def plan(s):
        s.inputs[0].cache_after()
        spread(s, block_per_row(s["mean"]).rfactor([1]))

    assert launch(check(norm, randn(6, 50), schedule=plan, reduction=50, scale=1.0)) == (6, 32)


@pytest.mark.parametrize("cache", ["", "cache_before", "cache_after"])
def test_a_reduction_that_is_returned_and_used(cache):
    def centre(x):
        top = x.max(1)
        return top, x - top[:, None]

    def plan(s):
        top = s.outputs[0]
        early = top.cache_before("shared") if cache == "cache_before" else top
        if cache == "cache_after":
            top.cache_after("shared")
        spread(s, block_per_row(early))

    assert launch(check(centre, randn(6, 50), schedule=plan, scale=1.0)) == (6, 32)


@pytest.mark.parametrize("memory", ["local", "shared"])
def test_a_tagged_mean_whose_sum_is_used_too(memory):
    def both(x):
        return x * x.sum(1, keepdims=True) + tag(x.mean(1, keepdims=True), "mean")

    def plan(s):
        spread(s, block_per_row(s["mean"].set_memory(memory)))

    assert launch(check(both, randn(6, 50), schedule=plan, reduction=50, scale=1.0)) == (6, 32)


@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: x.sum(1, keepdims=True)])
@pytest.mark.parametrize("memory", ["local", "shared"])
def test_a_returned_tag_is_written_from_its_own_loops(fn, memory):
    def plan(s):
        block_per_row(s["t"]).set_memory(memory)

    lowered = check(lambda x: tag(fn(x), "t"), randn(6, 50), schedule=plan, reduction=50)
    assert launch(lowered) == (6, 32)


def test_inline_at_keeps_what_an_earlier_call_inlined():
    def plan(s):
        tile = s.inputs[0].cache_after("shared").circular_buffer(2)
        total = s.outputs[0].cache_before()
        s.transform_like(total.split(1, 32))
        s.parallelize_like(bind(total, "BIDx", "serial", "TIDx"))
        s.inline_at(total, 2)
        s.inline_at(s.outputs[0], 1)
        assert tile.depth == 2

    check(lambda x: x.sum(1), randn(6, 100), schedule=plan, reduction=100)


def test_a_split_shifted_by_a_number():
    def plan(s):
        s.outputs[0].split(1, 4, shift=3)

    check(lambda x: x.sum(1), randn(6, 10), schedule=plan, reduction=10)


def test_two_serial_reductions_end_in_one_block():
    def plan(s):
        for stage in s.reductions:
            bind(stage, "BIDx", "TIDx").serialize_grid_reduction()
        s.outputs[0].parallelize(0, "TIDx")

    check(lambda x: x.max(0) + x.sum(0), randn(6, 50), schedule=plan, reduction=6)


@pytest.mark.parametrize("serial", [False, True])
def test_a_cluster_sums_what_the_grid_has_summed(serial):
    """The last blocks to arrive at each rank need not be in one cluster, so all must wait."""

    def plan(s):
        columns = bind(s["columns"], "BIDx", "cluster")
        if serial:
            columns.serialize_grid_reduction()
        bind(s.outputs[0], "cluster")

    lowered = check(
        lambda x: tag(x.sum(0), "columns").sum(), randn(9, 4), schedule=plan, reduction=36
    )
    assert ("cooperative" in lowered.ir("kernel")) != serial


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda s: s.outputs[0].reorder({0: 1, 1: 0}), "takes a list of axes"),
        (lambda s: s.outputs[0].reorder(1), "each of its 2 axes once"),
        (lambda s: s.outputs[0].rfactor(None), "has no axis None"),
        (lambda s: s.outputs[0].split(0, 2**70), "is the most"),
        (lambda s: s.inputs[0].cache_after("shared").set_layout([0, 1, 1]), "only once"),
        (lambda s: s.outputs[0].split(1, 4, shift=4), "cannot be shifted by 4"),
        (lambda s: s.inline_at("output", 1), "is not a stage"),
        (lambda s: s.inputs[1], r"test_manual_stages.py:\d+: the schedule raised IndexError"),
    ],
)
def test_a_misused_primitive_is_a_schedule_error(plan, message):
    with pytest.raises(fuser.ScheduleError, match=message):
        fuser.jit(lambda x: x.sum(1), schedule=plan).lower(randn(6, 50)).cuda  # noqa: B018
