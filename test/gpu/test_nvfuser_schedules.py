"""nvFuser's manual schedules, caches, profiler and aliases."""

import pytest
import torch
from support.pytorch import rand

from fuser.nvfuser import (
    DataType,
    FusionDefinition,
    LoadStoreOpType,
    LruFusionCache,
    MemoryType,
    ParallelType,
    PythonProfiler,
    SchedulerType,
    compute_tensor_descriptor,
    schedule,
)


def bind(tensor, *kinds):
    for position, kind in enumerate(kinds):
        tensor.axis(position).parallelize(ParallelType[kind])


def test_a_reduction_is_factored_and_bound():
    x = rand(6, 1000)
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.from_pytorch(x), [1])
        fd.add_output(fd.ops.neg(total))
        assert [axis.is_reduction() for axis in total.get_logical_domain()] == [False, True]
        total.split(1, 64).rfactor([1])
        bind(total, "grid_x", "block_x")
        fd.sched.parallelize_like(total)
    with PythonProfiler(auto_scheduled=False) as profiler:
        fd.manual_validate([x], [-x.sum(1)])
    (kernel,) = profiler.profile.kernel_profiles
    assert (kernel.scheduler, kernel.grid_str, kernel.block_str) == (
        "user",
        "[6, 1, 1]",
        "[64, 1, 1]",
    )


@pytest.mark.parametrize("issuers", ["serial", "block_x"])
def test_tma_moves_tiles_of_merged_axes(issuers):
    x = rand(5, 3, 300)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(doubled := fd.ops.mul(given, 2.0))
        cache = given.cache_after(LoadStoreOpType.tma)
        cache.set_memory_type(MemoryType.shared)
        fd.sched.transform_like(doubled.merge(0, 1).merge(0, 1).split(0, 256).split(0, 4))
        bind(cache, "grid_x", issuers, "tma")
        bind(doubled, "grid_x", "serial", "block_x")
    assert "cp.async.bulk.tensor" in fd.fusion.print_kernel()
    assert torch.equal(fd.manual_execute([x])[0], x * 2)


def test_threads_beyond_a_tile_fetch_nothing():
    x = rand(8, 1024)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(negated := fd.ops.neg(given))
        cache = given.cache_after(LoadStoreOpType.tma)
        cache.set_memory_type(MemoryType.shared)
        fd.sched.transform_like(negated.split(1, 256))
        bind(cache, "grid_x", "block_x", "tma")
        bind(negated, "grid_x", "unroll", "block_x")
    assert torch.equal(fd.manual_execute([x])[0], -x)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda y, scale: y.split(3, 2),
        lambda y, scale: y.merge(0),
        lambda y, scale: y.reorder({0: 3}),
        lambda y, scale: scale.split(0, 2),
    ],
)
def test_a_mistake_in_a_schedule_names_its_line(mistake):
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.mul(fd.define_tensor([-1]), scale := fd.define_scalar()))
        mistake(y, scale)
    with pytest.raises(RuntimeError, match=r"test_nvfuser_schedules\.py:\d+: .* has no "):
        fd.manual_execute([rand(4), 2.0])


@pytest.mark.parametrize("counted", [DataType.Int, DataType.Int32])
def test_a_schedule_reaches_the_tensors_that_it_names(counted):
    """Here scalars come before the tensors, and the inputs are updated in the opposite order."""
    x, y = rand(8), rand(6)
    with FusionDefinition() as fd:
        count, scale = fd.define_scalar(dtype=counted), fd.define_scalar()
        first, second = fd.from_pytorch(x, True), fd.from_pytorch(y, True)
        fd.add_output(scaled := fd.ops.mul(second, scale), second)
        fd.add_output(fd.ops.add(first, count), first)
        first.cache_after().split(0, 4)
        scaled.split(0, 3)
    stages = fd.fusion.print_math()
    assert "split i by 4" in stages and "split j by 3" in stages
    fd.manual_execute([2, 0.5, x, y])
    torch.testing.assert_close((x, y), (rand(8) + 2, rand(6) * 0.5))


def test_a_returned_reshape_of_an_input_can_be_scheduled():
    with FusionDefinition() as fd:
        fd.add_output(rows := fd.ops.reshape(fd.define_tensor([8]), [2, 4]))
        fd.add_output(fd.ops.neg(rows))
        rows.split(1, 2)
    x = rand(8)
    torch.testing.assert_close(fd.manual_execute([x]), [x.view(2, 4), -x.view(2, 4)])


def test_a_kind_of_scheduler_can_be_asked_for():
    x = rand(4, 9)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(fd.ops.sub(given, fd.ops.max(given, [1], True)))
        assert not schedule.can_schedule(fd.fusion, SchedulerType.reduction, [x])[0]
        chosen = schedule.schedule(fd.fusion, SchedulerType.inner_persistent, [x])
    assert torch.equal(fd.manual_execute([x], chosen)[0], x - x.amax(1, True))
    assert "threadIdx.x" in fd.fusion.print_kernel()


def test_only_the_selected_bindings_are_repeated():
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(fd.define_tensor([4, 8])))
        fd.add_output(z := fd.ops.abs(y))
        bind(z, "grid_x", "unroll")
        fd.sched.parallelize_like(z, selected_parallel_types={ParallelType.grid_x})
    stages = fd.fusion.print_math()
    assert (stages.count("BIDx"), stages.count("unroll")) == (2, 1)


def test_equal_definitions_share_an_executor():
    @LruFusionCache(max_fusions=2)
    def scaled(factor):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.mul(fd.define_tensor([-1]), fd.define_scalar(factor)))
        return fd

    assert scaled(2.0).fec is scaled(2.0).fec
    for factor in (3.0, 3.0000005, 2.0):
        assert torch.equal(scaled(factor).execute([rand(5)])[0], rand(5) * factor)
    assert scaled.num_fusions() == 2


def test_a_reshaped_or_updated_input_is_returned_as_its_own_memory():
    x, y = rand(2, 6), rand(3)
    with FusionDefinition() as fd:
        first, second = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(fd.ops.reshape(first, [3, 4]))
        fd.add_output(negated := fd.ops.neg(second), second)
        fd.add_output(negated)
    results = fd.execute([x, y])
    assert [r.data_ptr() for r in results] == [x.data_ptr(), y.data_ptr()]
    torch.testing.assert_close(results, [x.view(3, 4), -rand(3)])


def test_a_size_may_be_computed_in_floats():
    with FusionDefinition() as fd:
        x, share = fd.define_tensor([-1]), fd.define_scalar()
        width = fd.ops.cast(fd.ops.mul(share, 7), DataType.Int)
        fd.add_output(fd.ops.pad(x, [width, 0]))
    for given, zeros in ((2.5, 17), (0.5, 3)):
        assert torch.equal(
            fd.execute([rand(3), given])[0], torch.nn.functional.pad(rand(3), (zeros, 0))
        )


def test_a_size_may_come_from_any_op_on_scalars():
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1]), fd.define_scalar(dtype=DataType.Int)
        fd.add_output(fd.ops.topk(x, fd.ops.gcd(n, 6))[0])
    for n, k in ((4, 2), (9, 3)):
        assert torch.equal(fd.execute([rand(5), n])[0], rand(5).topk(k).values)


def test_the_gradients_of_attention():
    q, k, v, dy = (rand(1, 2, 9, 8, seed=seed, grad=True) for seed in range(4))
    with FusionDefinition() as fd:
        *operands, slope = map(fd.from_pytorch, (q, k, v, dy))
        output, totals, *_ = fd.ops.sdpfa_fwd(*operands, is_causal=True)
        for gradient in fd.ops.sdpfa_bwd(slope, *operands, output, totals, is_causal=True):
            fd.add_output(gradient)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    results = fd.execute([x.detach() for x in (q, k, v, dy)])
    torch.testing.assert_close(results, list(torch.autograd.grad(y, (q, k, v), dy)))


def test_scaled_products_and_groups_along_each_axis():
    a, b, stack = rand(6, 8), rand(8, 4), rand(2, 6, 8)
    ends, scale = torch.tensor([3, 4], dtype=torch.int32, device=a.device), rand(6, 2)
    with FusionDefinition() as fd:
        ta, tb, tstack, tends, tscale = map(fd.from_pytorch, (a, b, stack, ends, scale))
        fd.add_output(fd.ops.grouped_mm(ta, tb, tends))
        fd.add_output(fd.ops.grouped_mm(tstack, tb, tends))
        fd.add_output(fd.ops.scaled_mm(ta, tb, tscale, tb, dtype=DataType.Float)[0])
    expected = [
        torch.stack([a[:, :3] @ b[:3], a[:, 3:4] @ b[3:4]]),
        torch.cat([stack[0] @ b[:, :3], stack[1] @ b[:, 3:]], 1),
        a * scale.repeat_interleave(4, 1) @ (b * b),
    ]
    torch.testing.assert_close(fd.execute([a, b, stack, ends, scale]), expected)


def test_strides_are_described_as_in_nvfuser():
    assert compute_tensor_descriptor([4, 1, 3], [1, 7, 8]) == ([False, None, True], [0, 1, 2])
