"""Each way that fuser synchronises, thousands of times on a GPU, since a simulator can be wrong.

Sums are of small integers, so one wrong bit is a race. The inputs stay in L2, where loads land
soonest, while another stream keeps the device busy. `--examples N` runs N times as long.
"""

import numpy as np
import pytest
import torch
from support.attention import as_on, attend, distance, scores, wide

import fuser
from fuser import MatmulSchedule

pytestmark = pytest.mark.needs_gpu
RUNS = 2000


def integers(*shape, dtype=torch.int32, most=1, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randint(-most, most + 1, shape, generator=generator, device="cuda").to(dtype)


@pytest.fixture
def stress(examples):
    """Calls `fused` on each of `cases` in turn, so that stale data from the last call shows."""

    def run(fused, cases, expect, *markers):
        code = fused.lower(*cases[0]).cuda if markers else ""
        assert all(marker in code for marker in markers)
        wanted = [expect(*case) for case in cases]
        side, noise = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda")
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for turn in range(RUNS * len(examples(1)) // 20):
            if turn % 4 == 1:
                with torch.cuda.stream(side):
                    noise.t().contiguous().sort()
            results = [fused(*cases[i % len(cases)]) for i in range(20)]
            for i, result in enumerate(results):
                wrong += (result != wanted[i % len(cases)]).sum()
        assert int(wrong) == 0

    return run


def ring_of_rows(via, threads, each, stages, specialized=False):
    def plan(s):
        ring = s.inputs[0].cache_after("shared", via=via)
        total = s.reductions[0].split(1, threads * each).split(2, each)
        total.parallelize(0, "BIDx").parallelize(2, "TIDx").parallelize(3, "unroll")
        s.transform_like(total)
        s.parallelize_like(total)
        if via == "cp.async":  # Threads copy other elements than they read.
            ring.parallelize(2, "serial").parallelize(3, "serial").merge(2)
            ring.split(2, 4).split(2, threads).parallelize(3, "TIDx").parallelize(4, "vectorize")
        ring.circular_buffer(stages, warp_specialized=specialized)
        s.inline_at(total, 2)

    return plan


@pytest.mark.parametrize(
    "ring",
    [
        ("tma", 128, 32, 2, True),
        ("tma", 128, 32, 2, False),
        ("tma", 512, 32, 2, True),
        ("tma", 32, 32, 2, True),
        ("tma", 128, 2, 3, True),
        ("cp.async", 128, 32, 2),
        ("cp.async", 64, 4, 4),
    ],
    ids=str,
)
def test_threads_read_a_ring(ring, stress):
    fused = fuser.jit(lambda x: x.sum(1), schedule=ring_of_rows(*ring), dynamic=False)
    cases = [(integers(1, 65536, most=999, seed=i).expand(1056, -1),) for i in range(2)]
    marker = "cp.async.bulk.tensor" if ring[0] == "tma" else "cp.async.commit_group"
    stress(fused, cases, lambda x: x.sum(1), marker)


@pytest.mark.parametrize("slots", [1, 2])
def test_tiles_leave_by_tma(slots, stress):
    def plan(s):
        out = s.outputs[0]
        source = s.inputs[0].cache_after("shared", via="tma")
        result = out.cache_before("shared", via="tma")
        for stage in (source, result, out):
            stage.split(1, 128).split(0, 8).reorder([0, 2, 1, 3]).parallelize(0, "BIDx")
        result.parallelize(2, "TIDy").parallelize(3, "TIDx")
        out.parallelize(2, "bulk").parallelize(3, "bulk")
        source.circular_buffer(2)
        if slots > 1:
            result.circular_buffer(slots)
        s.inline_at(out, 2)

    cases = [(integers(1056, 2048, most=999, seed=i),) for i in range(2)]
    stress(fuser.jit(lambda x: x + 1, schedule=plan), cases, lambda x: x + 1, "bulk_group")


def product(a, b, c):
    return a @ b.T + c


MATMULS = {
    "a ring for wgmma": (MatmulSchedule((128, 128, 64), 2, store="direct"), "wgmma"),
    "one slot": (MatmulSchedule((64, 64, 64), 1), "wgmma"),
    "tma stores": (MatmulSchedule((128, 64, 64), store="tma"), "bulk_group"),
    "multicast of b": (MatmulSchedule((128, 128, 64), 2, cluster=(2, 1)), "multicast"),
    "multicast of a": (MatmulSchedule((64, 128, 64), 3, cluster=(1, 2)), "multicast"),
    "a serial reduction": (MatmulSchedule((128, 128, 64), split_k=4), "fuser_acquire"),
    "a second launch": (MatmulSchedule((128, 128, 64), split_k=2, finish="launch"), "wgmma"),
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name, stress):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    (plan, marker), shapes = MATMULS[name], ((2048, 512), (2304, 512), (2048, 2304))
    cases = [[integers(*shape, dtype=torch.float16, seed=i) for shape in shapes] for i in range(2)]

    def expect(*operands):
        return product(*(x.double() for x in operands)).half()

    stress(fuser.jit(product, schedule=plan), cases, expect, marker)


def spread_over(kind, parts, serial=False):
    def plan(s):
        total = s.reductions[0].split(1, 128).split(1, parts, inner=False)
        total.parallelize(0, "BIDx").parallelize(1, kind).parallelize(3, "TIDx")
        s.transform_like(total)
        s.parallelize_like(total)
        if serial:
            total.serialize_grid_reduction()

    return plan


@pytest.mark.parametrize(
    ("plan", "marker"),
    [
        (spread_over("cluster", 8), "barrier.cluster"),
        (spread_over("cluster", 2), "barrier.cluster"),
        (spread_over("BIDy", 16), "atom"),
        (spread_over("BIDy", 16, serial=True), "fuser_acquire"),
    ],
    ids=["a cluster of 8", "a cluster of 2", "tickets", "turns"],
)
def test_sums_across_blocks(plan, marker, stress):
    cases = [(integers(300, 8192, most=999, seed=i),) for i in range(2)]
    stress(fuser.jit(lambda x: x.sum(1), schedule=plan), cases, lambda x: x.sum(1), marker)


def test_all_blocks_get_a_sum_of_the_grid(stress):
    def centre(x):
        return x - x.sum(1)[:, None]

    cases = [(integers(8, 65536, most=999, seed=i),) for i in range(2)]
    stress(fuser.jit(centre, schedule=spread_over("BIDy", 16)), cases, centre, "fuser_acquire")


def test_each_launch_sees_all_that_the_one_before_wrote(stress):
    """The launches overlap, and the memory of each intermediate is soon used again."""
    step = fuser.jit(lambda x: x[::-1].T + x.sum(0) % 7)

    def eager(x):
        return x.flip(0).T + x.sum(0) % 7

    cases = [(integers(512, 512, dtype=torch.int64, most=999, seed=i),) for i in range(2)]
    assert "griddepcontrol.wait" in step.lower(*cases[0]).cuda
    stress(lambda x: step(step(step(x))), cases, lambda x: eager(eager(eager(x))))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("queries", "head"), [(1024, 64), (700, 128), (1, 128)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_chain_gives_the_same_bits_every_time(masked, queries, head, arch, stress):
    """Its rings, delayed products, turns, staged reads and merged parts."""

    def attention(q, k, v, bias):
        s = scores(q, k) + bias
        return attend(np.where(distance(s) >= 0, s, -np.inf) if masked else s, v)

    fused = fuser.jit(attention, dynamic=False, **as_on(arch, 132))
    shapes = [(1, 24, n, head) for n in (queries, 1024, 1024)] + [(queries, 1024)]
    cases = [
        [integers(*shape, dtype=torch.half, seed=4 * i + j) for j, shape in enumerate(shapes)]
        for i in range(2)
    ]
    stress(fused, cases, fused)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("heads_with_keys", [1, 3])
def test_a_chain_walks_in_laps(heads_with_keys, arch, stress):
    def summed(k, q, v):
        s = wide(k @ q.mT)
        return wide(np.where(distance(s) <= 0, np.sign(s), 0).astype(v.dtype) @ v).sum(1)

    def eager(k, q, v):
        return ((k.float() @ q.float().mT).sign().triu() @ v.float()).sum(1)

    fused = fuser.jit(summed, dynamic=False, **as_on(arch, 132))
    shapes = [(64, heads, 512, 64) for heads in (heads_with_keys, 3, 3)]
    cases = [
        [integers(*shape, dtype=torch.half, seed=3 * i + j) for j, shape in enumerate(shapes)]
        for i in range(2)
    ]
    assert len(fused.lower(*cases[0]).kernels) == 1
    stress(fused, cases, eager)


def test_mma_sync_multiplies_out_of_a_ring(stress):
    fused = fuser.jit(lambda a, b: a @ b.T, schedule=MatmulSchedule(instruction="mma"))
    cases = [
        [integers(1536, 512, dtype=torch.half, seed=2 * i + j) for j in (0, 1)] for i in (0, 1)
    ]
    stress(fused, cases, lambda a, b: a @ b.T, "ldmatrix", "cp.async")


@pytest.mark.parametrize("shape, axis", [((1 << 22,), 0), ((3, 300_001), 1), ((20_000, 96), 0)])
def test_blocks_of_a_scan_pass_on_their_totals(stress, shape, axis):
    cases = [(integers(*shape, seed=seed),) for seed in range(3)]
    fused = fuser.jit(lambda x: np.cumsum(x, axis, np.int32))
    stress(fused, cases, lambda x: x.cumsum(axis).int())
