"""Launching on a GPU: array libraries, streams, threads, CUDA graphs and memory."""

import gc
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, randn

import fuser
from fuser.backend_cuda import launch
from fuser.backend_cuda.driver import OutOfMemoryError
from fuser.runtime import timing

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.needs_gpu
BUSY = 200_000_000
"""Clock cycles for which `torch.cuda._sleep` holds up a stream: about a tenth of a second."""


def affine(x, v, scale):
    return x * scale + v, x.max(1)


def column_statistics(x):
    return x.max(0), x.sum(0)


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randint(-8, 8, shape, device="cuda", generator=generator).float()


def assert_affine(found, x, v, scale):
    assert torch.equal(found[0], x * scale + v)
    assert torch.equal(found[1], x.amax(1))


def test_numpy_arrays_are_staged_with_their_strides():
    def update(total, x):
        total += x.sum(0)
        return x.T * 2

    base, x = np.zeros(40, np.float32), randn(64, 41)[::-1, 1::2]
    np.testing.assert_array_equal(fuser.jit(update)(base[::2], x), x.T * 2)
    assert_close(base[::2], x.astype(float).sum(0), reduction=64)
    assert not base[1::2].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int32"])
def test_torch_tensors_in_and_out(dtype):
    fused = fuser.jit(affine)
    x, v = (t.to(getattr(torch, dtype)) for t in (whole(33, 128), whole(128)))
    for scale in (2, 3, 4):
        assert_affine(fused(x, v, scale), x, v, scale)


def test_each_layout_of_a_tensor_gets_a_kernel_that_fits():
    fused, base = fuser.jit(lambda x: x + x), whole(2048)
    layouts = [(0, 16, 1), (2, 16, 1), (1, 16, 1), (0, 18, 1), (0, 17, 1), (0, 0, 1), (0, 1, 64)]
    for offset, *strides in [*layouts, *layouts, (1, 16, 1), (0, 16, 1), (4, 16, 1), (1, 16, 1)]:
        x = base.as_strided((64, 16), strides, offset)
        assert torch.equal(fused(x), x + x)
    assert fused(base[:0]).shape == (0,)


def test_constants_and_host_scalars_beside_gpu_tensors():
    table, weights = np.float32([3, 1, 4, 1]), whole(4)
    fused, x = fuser.jit(lambda x, s: x * table + weights * s), whole(5, 4)
    for s in (2.0, 3.0):
        wanted = x * torch.from_numpy(table).cuda() + weights * s
        assert torch.equal(fused(x, torch.tensor(s)), wanted)


def test_arrays_on_different_devices_are_refused():
    fused = fuser.jit(np.add)
    for other in (torch.ones(4), np.ones(4, np.float32)):
        with pytest.raises(fuser.ArgumentError, match=r"test_runtime.py:\d+: .*cuda:0 and cpu"):
            fused(whole(4), other)


def test_overlapping_tensors_are_read_as_they_were_at_entry():
    def add_into(a, b):
        a += b

    fused = fuser.jit(add_into)
    fused(whole(1 << 20), whole(1 << 20))
    x = whole((1 << 20) + 4)
    wanted = x[4:] + x[:-4]
    fused(x[4:], x[:-4])
    assert torch.equal(x[4:], wanted)


def test_a_call_runs_on_the_callers_stream_and_does_not_wait():
    fused, x, v = fuser.jit(affine), whole(256, 512), whole(512)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            fused(x.add_(1), v, 2.0)
            torch.cuda._sleep(BUSY)
            found = fused(x.add_(1), v, 2.0)
            assert not stream.query()
            assert_affine(found, x, v, 2.0)


def test_a_chain_of_calls_sees_each_result_whole():
    fused, x = fuser.jit(lambda x: x[::-1] + 1), whole(1 << 20)
    found = fused(x)
    torch.cuda._sleep(BUSY)
    for _ in range(199):
        found = fused(found)
    assert torch.equal(found, x + 200)


def test_calls_in_flight_on_two_streams_share_no_workspace():
    fused = fuser.jit(column_statistics)
    inputs = [whole(1 << 15, 64, seed=seed) for seed in range(2)]
    streams = [torch.cuda.Stream() for _ in inputs]
    fused(inputs[0])
    torch.cuda.synchronize()
    found = []
    for turn in range(100):
        for x, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if turn else BUSY)
                found.append((x, fused(x)))
    torch.cuda.synchronize()
    for x, (highest, total) in found:
        assert torch.equal(highest, x.amax(0))
        assert torch.equal(total, x.sum(0))


def test_eight_threads_on_a_cold_cache_with_their_own_shapes_and_streams():
    fuser.clear_cache()
    fused, start = fuser.jit(affine), threading.Barrier(8)
    inputs = [(whole(10 + 7 * k, 96, seed=k), whole(96, seed=k)) for k in range(8)]
    torch.cuda.synchronize()

    def work(k):
        x, v = inputs[k]
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            for scale, found in [(s, fused(x, v, s)) for s in map(float, range(50))]:
                assert_affine(found, x, v, scale)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_thread_that_has_not_used_cuda_can_call():
    fused, x = fuser.jit(np.negative), whole(100)
    fused(x)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(fused, x).result(), -x)


@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_replays_a_grid_reduction(warm):
    fused, x = fuser.jit(column_statistics), whole(1 << 15, 64 + 32 * warm)
    if warm:
        fused(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        highest, total = fused(x)
    for seed in range(3):
        x.copy_(whole(*x.shape, seed=seed))
        graph.replay()
        assert torch.equal(highest, x.amax(0))
        assert torch.equal(total, x.sum(0))


def test_replayed_dropout_draws_a_new_mask_each_time():
    def dropout(x, offset):
        keep = fuser.ops.uniform(x.shape, 1234, offset) < 0.5
        offset += 1
        return np.where(keep, x * 2, 0)

    fused, x = fuser.jit(dropout), torch.ones(1 << 16, device="cuda")
    offset, graph = torch.zeros((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fused(x, offset)
    for turn in range(3):
        graph.replay()
        wanted = dropout(np.ones(1 << 16, np.float32), np.array(turn))
        np.testing.assert_array_equal(found.cpu().numpy(), wanted)


def test_a_graph_outlives_its_function_and_the_caches(monkeypatch):
    table, x = np.float32([2, 7, 1, 8]), whole(9, 4)
    fused, graph = fuser.jit(lambda x: x * table - 5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fused(x)
    del fused
    fuser.clear_cache()
    gc.collect()
    monkeypatch.setattr(launch, "IDLE_MODULES", 0)
    other = fuser.jit(lambda x: x * np.float32([5, 3, 9, 9]) + 11)
    other(x)
    assert not launch._idle
    graph.replay()
    assert torch.equal(found, x * torch.from_numpy(table).cuda() - 5)


def test_a_hundred_thousand_calls_leak_nothing():
    fused, x = fuser.jit(lambda x, s: (x * s).sum(0)), whole(4096, 32)

    def use(calls):
        for k in range(calls):
            fused(x, float(k))
        torch.cuda.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated()

    use(100)
    tracemalloc.start()
    try:
        host, device = use(100)
        later_host, later_device = use(100_000)
    finally:
        tracemalloc.stop()
    assert later_host - host < 50_000
    assert later_device == device


def test_running_out_of_memory_raises_and_the_next_call_works():
    fused = fuser.jit(lambda a, b: a[:, None] + b, dynamic=True)
    huge = np.zeros(1 << 19, np.float32)
    with pytest.raises(OutOfMemoryError):
        fused(huge, huge)
    with pytest.raises(torch.OutOfMemoryError):
        fused(whole(1 << 19), whole(1 << 19))
    a = whole(48)
    assert torch.equal(fused(a, a), a[:, None] + a)


def test_autotuning_runs_once_and_never_on_the_arguments(monkeypatch):
    def accumulate(total, x):
        total += (x * x).sum(1)

    races, microseconds = [], timing.microseconds
    monkeypatch.setattr(timing, "microseconds", lambda *a: races.append(a) or microseconds(*a))
    fuser.clear_cache()
    x = whole(512, 2048)
    for _ in range(2):
        total = torch.zeros(512, device="cuda")
        fuser.jit(accumulate, autotune=True)(total, x)
        assert torch.equal(total, (x * x).sum(1))
        assert len(races) == 1


def test_explain_and_check_take_gpu_tensors():
    fused, x, v = fuser.jit(affine), whole(64, 256), whole(256)
    fused.check(x, v, 2.0)
    for account in fused.explain(x, v, 2.0):
        assert account.time > 0
        assert "of the floor's speed" in str(account)


def test_cupy_arrays_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    fused = fuser.jit(affine)
    x, v = cupy.arange(1 << 20, dtype="f4").reshape(-1, 256)[::-1], cupy.ones(256, "f4")
    cupy.cuda.Device().synchronize()
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            x += 1
            scaled, highest = fused(x, v, 2.0)
            assert isinstance(scaled, cupy.ndarray)
            assert (scaled == x * 2 + v).all()
            assert (highest == x.max(1)).all()
    with pytest.raises(fuser.ArgumentError, match="cannot be mixed"):
        fused(x, whole(256), 2.0)


def test_jax_arrays_are_ordered_with_jaxs_own_work():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    fused, ones = fuser.jit(affine), jax.numpy.ones((2048, 2048))
    for k in range(3):
        x = (ones @ ones) @ ones / 2048**2 + k
        scaled, highest = fused(x, ones[0], 2.0)
        assert isinstance(scaled, jax.Array)
        assert (scaled == 2 * k + 3).all()
        assert (highest == k + 1).all()
    total, large = fuser.jit(lambda x: (x.sum(), x > 0))(ones.astype("bfloat16"))
    assert (total == 2048**2) & large.all()

    def bump(x):
        x += 1

    with pytest.raises(fuser.ArgumentError, match="immutable"):
        fuser.jit(bump)(ones)


@pytest.mark.parametrize("fn", [np.sum, lambda x: np.cumsum(x)[-1]])
def test_a_cupy_graph_owns_its_memory_for_as_long_as_it_lives(fn):
    cupy = pytest.importorskip("cupy")
    fused, pool = fuser.jit(fn), cupy.get_default_memory_pool()

    def captured():
        stream.begin_capture()
        return fused(x), stream.end_capture()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(1 << 22, "f4")
        fused(x)
        total, graph = captured()
        bystanders = [cupy.full(n, 7, "i4") for n in (128, 1 << 14, 1 << 18) for _ in range(64)]
        graph.launch(stream)
        assert total == 1 << 22 and all((y == 7).all() for y in bystanders)
        del total, graph, bystanders
        used = []
        for _ in range(20):
            captured()
            stream.synchronize()
            time.sleep(0.01)  # The driver tells of a graph's end from a thread of its own.
            used.append(pool.used_bytes())
        assert used[-1] <= used[5]


def test_jax_arrays_of_any_layout_and_results_of_64_bits():
    jax = pytest.importorskip("jax")
    from jax.experimental.layout import Format, Layout

    host = np.full((3, 4), 2**30, np.int32) + np.arange(12, dtype=np.int32).reshape(3, 4)
    rows, fused = jax.numpy.asarray(host), fuser.jit(lambda x: x.sum(1))
    for x in (rows, jax.device_put(rows, Format(Layout(major_to_minor=(1, 0)), rows.sharding))):
        np.testing.assert_array_equal(fused(x), host.sum(1))


def test_jax_may_donate_an_argument_right_after_a_call():
    jax = pytest.importorskip("jax")
    fused, step = fuser.jit(lambda x: np.cumsum(x)), jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jax.numpy.ones(1 << 24, "i4")
    for count in range(1, 30):
        sums = fused(x)
        x = step(x)
        assert np.asarray(sums)[-1] == count << 24
