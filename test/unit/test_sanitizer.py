"""Each check of the simulator, on a kernel with one fault. test/gpu runs most of them unbroken."""

import numpy as np
import pytest
from support import handwritten as good
from support.handwritten import blank, copy, integers, warp

import fuser
from fuser.backend_sim import Simulator
from fuser.dialects.dtypes import F32
from fuser.dialects.errors import SanitizerError
from fuser.dialects.types import Array

BOUNDS = {
    "past the end": (
        lambda: warp(copy("x[tid.x + 33]", "r[0]")),
        r"out of bounds: thread \(31, 0, 0\) of block \(0, 0, 0\) reads %x\[64\]",
    ),
    "before the start": (lambda: warp(copy("x[0]", "y[tid.x - 1]")), r"bounds.* writes %y\[-1\]"),
    "half of a vector": (
        lambda: warp(copy("x[4]", "r[0]", 4), x=integers(6)),
        r"out of bounds.* 4 elements at %x\[4\]",
    ),
    "in a gap": (
        lambda: warp(copy("x[tid.x]", "r[0]"), x=integers(8, 8)[:, :5]),
        r"%x\[5\], in a gap",
    ),
    "shared": (lambda: warp(copy("x[0]", "s[tid.x * 3]")), r"out of bounds.* %s\[66\]"),
    "local": (lambda: warp(copy("x[0]", "r[tid.x]")), r"out of bounds.* %r\[4\]"),
    "a peer": (
        lambda: good.cluster_rotation().replace("(rank + 1) mod 4", "rank + 1"),
        "names block 4 of a cluster of 4",
    ),
    "a bound value": (
        lambda: good.last_block_sums().replace("constant 1", "constant 2"),
        "binds 10 to `ticket`",
    ),
    "an unswitch that tests the last iteration": (
        lambda: good.unswitched_sum().replace("min(i * 4 mod 3 + 3, 2)", "(i * 4 + 3) mod 3"),
        r"out of bounds.* reads %x\[10\]",
    ),
    "a misaligned index": (lambda: warp(copy("x[2]", "r[0]", 4)), r"misaligned.* %x\[2\]"),
    "a misaligned base": (
        lambda: warp(copy("x[0]", "r[0]", 4), x=integers(64)[1:]),
        "misaligned.* promises 4",
    ),
    "misaligned registers": (lambda: warp(copy("x[0]", "r[1]", 2)), r"misaligned.* %r\[1\]"),
    "a misaligned offset": (
        lambda: warp(copy("x[0]", "s[tid.x * 2]", 2)).replace("at 0", "at 4"),
        r"misaligned.* %s\[0\]",
    ),
}

UNDEFINED = {
    "shared": (lambda: warp(copy("s[3]", "r[0]")), r"never written.* reads %s\[3\]"),
    "local": (
        lambda: warp(f"kernel.if tid.x < 9 {{ {copy('x[0]', 'r[1]')} }}" + copy("r[1]", "s[0]")),
        r"never written: thread \(9, 0, 0\).* %r\[1\]",
    ),
    "a workspace": (
        lambda: good.last_block_sums().without(" zeroed"),
        r"never written.* %count\[0\]",
    ),
    "a buffer that another has replaced": (
        lambda: warp(
            "%t = kernel.alloc : !tensor.array<[64], f32, shared> at 0"
            f" {copy('x[0]', 's[tid.x]')} {copy('x[0]', 't[tid.x]')} {copy('s[tid.x]', 'r[0]')}"
        ),
        "never written.* through another allocation",
    ),
    "a ragged tile that is skipped and not filled": (
        lambda: good.async_broadcast_add().replace(
            "kernel.cp_async 1 from %x[at] to %xs[tid.y * 96 + tid.x] if at < 480",
            "kernel.if at < 480 { kernel.cp_async 1 from %x[at] to %xs[tid.y * 96 + tid.x] }",
        ),
        "never written.* %xs",
    ),
}

ADD = "%one = scalar.constant 1.0 : f32 %old = kernel.atomic add %one to %y[0] "


def through_global_memory(barrier, index):
    """Two blocks of a cluster fill y, and after the barrier each thread reads `y[index]`."""
    body = f"{copy('x[0]', 'y[rank * 32 + tid.x]')} {barrier} {copy(f'y[{index}]', 'r[0]')}"
    return warp(body).replace("block [32, 1, 1]", "block [32, 1, 1] cluster 2")


RACES = {
    "read after write": (
        lambda: good.reverse_blocks().without("kernel.barrier block  // filled"),
        r"race: .* reads %s\[63\], which thread \(63, 0, 0\) .* wrote \(kernel.store at k.mlir:5\)",
    ),
    "write after read, over a back edge": (
        lambda: good.reverse_blocks().without("kernel.barrier block  // drained"),
        r"race: .* writes %s\[\d+\], which thread .* read",
    ),
    "write after an earlier read of many": (
        lambda: warp(
            f"{copy('x[0]', 's[tid.x]')} kernel.barrier block {copy('s[0]', 'r[0]')}"
            f" kernel.if tid.x == 0 {{ {copy('s[0]', 'r[0]')} {copy('x[0]', 's[0]')} }}"
        ),
        r"race: thread \(0, 0, 0\) .* writes %s\[0\], which thread .* read",
    ),
    "two writes at once": (lambda: warp(copy("x[0]", "s[tid.x floordiv 2]")), "race: .* wrote"),
    "two blocks": (lambda: warp(copy("x[0]", "y[tid.x]"), grid=2), r"race: .* %y\[0\]"),
    "two blocks that are never resident together": (
        lambda: warp(f"kernel.if tid.x == 0 {{ {copy('x[0]', 'y[bid.x mod 64]')} }}", 1024, 65),
        r"race: .* %y\[0\]",
    ),
    "arguments that overlap": (
        lambda: warp(copy("x[tid.x]", "y[tid.x]"), x=(both := blank(64))[4:], y=both),
        "race: .* writes %y",
    ),
    "a barrier among other warps": (
        lambda: good.named_barriers().replace("tid.y floordiv 2", "tid.y mod 2"),
        "race: .* reads %s",
    ),
    "reads by all after an atomic by the last": (
        lambda: warp(f"kernel.if tid.x == 31 {{ {ADD} }}" + copy("y[0]", "r[0]")),
        r"race: .* reads %y\[0\], which thread \(31, 0, 0\) .* updated",
    ),
    "atomics by all after a read by the last": (
        lambda: warp(f"kernel.if tid.x == 31 {{ {copy('y[0]', 'r[0]')} }}" + ADD),
        r"race: .* updates %y\[0\], which thread \(31, 0, 0\) .* read",
    ),
    "a TMA load after an atomic": (
        lambda: good.tma_after_threads().replace("// written", ADD.replace("%y", "%z")),
        r"kernel.tma_load: race: .* reads %z\[0\], which thread .* updated",
    ),
    "an atomic that releases nothing": (
        lambda: good.last_block_sums().without(" ordered"),
        "race: .* reads %parts",
    ),
    "a release that covers one thread": (
        lambda: good.last_block_sums().without("kernel.barrier block  // written"),
        "race: .* reads %parts",
    ),
    "blocks that do not wait their turn": (
        lambda: good.serial_sum_with_tma_store().replace("until t mod 6", "until 0"),
        "(race|never written): .* %work",
    ),
    "a peer's memory after a block barrier": (
        lambda: good.cluster_rotation().replace("cluster  // filled", "block"),
        "race: .* reads %s",
    ),
    "a peer's global write after a barrier for shared memory": (
        lambda: through_global_memory("kernel.barrier cluster for shared", "32 - rank * 32"),
        "race: .* reads %y",
    ),
    "a block's own global write after a barrier for shared memory": (
        lambda: through_global_memory("kernel.barrier cluster for shared", "rank * 32"),
        "race: .* reads %y",
    ),
    "ownership as the zero-fill flag": (
        lambda: good.async_broadcast_add().replace(
            "kernel.if tid.y == 0 { kernel.cp_async 1 from %v[tid.x] to %vs[tid.x] }",
            "kernel.cp_async 1 from %v[tid.x] to %vs[tid.x] if tid.y == 0",
        ),
        r"kernel.cp_async: race: .* writes %vs\[0\]",
    ),
    "a TMA store by every block": (
        lambda: good.serial_sum_with_tma_store().replace("if t mod 6 == 5", "if true"),
        r"kernel.tma_store: race: .* writes %y\[\d+\], which a TMA store of",
    ),
}

ASYNCHRONOUS = {
    "no wait for cp.async": (
        lambda: good.async_broadcast_add().without("kernel.wait copy"),
        "reads %xs.* which a cp.async may still write",
    ),
    "no commit": (
        lambda: good.async_broadcast_add().without("kernel.commit copy"),
        "a cp.async may still write",
    ),
    "a wait that leaves too many": (
        lambda: good.async_ring().replace("pending 1", "pending 2"),
        "a cp.async may still write",
    ),
    "a wait after the barrier": (
        lambda: good.async_broadcast_add().replace(
            "kernel.wait copy\n      kernel.barrier block", "kernel.barrier block kernel.wait copy"
        ),
        "race: .* reads %vs",
    ),
    "no wait for TMA": (
        lambda: good.tma_load().replace("parity 0", "parity 1"),
        "which a TMA load on %full.* may still write",
    ),
    "too few bytes expected": (
        lambda: good.tma_load().replace("expect 2048", "expect 1024"),
        "wrong byte count",
    ),
    "an mbarrier that is not initialised": (
        lambda: good.tma_load().without("kernel.mbarrier_init %full[0] count 1"),
        "no initialised mbarrier",
    ),
    "an mbarrier used before its initialisation is seen": (
        lambda: good.tma_load().without("kernel.barrier block  // initialised"),
        "race: .* uses %full.* before .* has initialised it",
    ),
    "no mbarrier fence": (
        lambda: good.specialized_matmul().without("kernel.fence mbarrier"),
        "missing fence: .* fenced its initialisation",
    ),
    "a box at a misaligned address": (
        lambda: good.tma_load().replace("at 1024", "at 1040"),
        "misaligned: .* 128 bytes",
    ),
    "a box at a misaligned coordinate": (lambda: good.tma_load(corner=(0, 4)), "misaligned"),
    "a tensor map larger than its array": (
        lambda: good.tma_load(corner=(8, 0)).replace("shape [20", "shape [21"),
        "out of bounds: .* reads %x",
    ),
    "zeros from a map that starts before its array": (
        lambda: good.tma_load(corner=(8, 0)).replace("%x shape", "%x offset -128 shape"),
        "out of bounds: .* starts before its array",
    ),
    "a store at a negative coordinate": (
        lambda: good.tma_store().replace("at [1, 0,", "at [1, -1,"),
        "out of bounds: .* starts before the array",
    ),
    "a store over the end of a row that ends inside a chunk": (
        lambda: good.tma_store().replace("shape [3, 6, 60]", "shape [3, 6, 59]"),
        "out of bounds: .* rows of 59 elements",
    ),
    "no proxy fence": (
        lambda: good.tma_store().without("kernel.fence proxy"),
        "missing proxy fence",
    ),
    "a proxy fence before the write": (
        lambda: (
            good.tma_store()
            .without("kernel.fence proxy")
            .replace("kernel.copy", "kernel.fence proxy kernel.copy")
        ),
        "missing proxy fence",
    ),
    "a buffer rewritten while a store reads it": (
        lambda: good.tma_store().replace("wait bulk", "wait bulk pending 1"),
        "race: .* writes %s.* which a TMA store .* may still read",
    ),
    "a wait for a store that the others do not see": (
        lambda: good.tma_store().without("kernel.barrier block  // drained"),
        "race: .* writes %s.* may still read",
    ),
    "an exit while a store reads": (
        lambda: good.serial_sum_with_tma_store().without("kernel.wait bulk"),
        "early exit",
    ),
    "an exit while a peer reads": (
        lambda: good.cluster_rotation().without("kernel.barrier cluster only wait"),
        "early exit",
    ),
    "an exit while a peer arrives": (
        lambda: good.specialized_matmul().without("kernel.barrier cluster  // finished"),
        "early exit",
    ),
    "a slot released while a wgmma reads it": (
        lambda: good.specialized_matmul().replace("mma pending 1", "mma pending 2"),
        "race: .* which a wgmma .* may still read",
    ),
    "a multicast that waits for its own block only": (
        lambda: (
            good.specialized_matmul()
            .replace("count 8", "count 4")
            .replace("mod 32 < 2", "mod 32 == 0")
            .without(" of tid.x mod 2")
        ),
        "race: .* writes %bs",
    ),
    "a producer that does not wait": (
        lambda: good.specialized_matmul().replace("1 - i floordiv 2 mod 2", "1"),
        "early arrival|race",
    ),
    "no proxy fence between a read and TMA": (
        lambda: good.tma_refill().without("kernel.fence proxy"),
        r"missing proxy fence: .* writes %s .*kernel.copy at k.mlir",
    ),
    "a proxy fence before the read": (
        lambda: (
            good.tma_refill()
            .without("kernel.fence proxy")
            .replace("kernel.copy", "kernel.fence proxy kernel.copy")
        ),
        "missing proxy fence",
    ),
    "no proxy fence in the block that a multicast reaches": (
        lambda: good.tma_refill(multicast=True).replace(
            "kernel.fence proxy", "kernel.if rank == 0 { kernel.fence proxy }"
        ),
        "missing proxy fence",
    ),
    "no proxy fence between a write and TMA's write": (
        lambda: (
            good.tma_after_threads()
            .without("kernel.copy 1 from %x[tid.x] to %s[tid.x]")
            .replace("kernel.fence proxy", f"kernel.fence proxy {copy('x[0]', 's[tid.x]')}")
        ),
        "missing proxy fence: .* writes %s",
    ),
    "no proxy fence between a global write and TMA's read": (
        lambda: good.tma_after_threads().without("kernel.fence proxy"),
        "missing proxy fence: .* reads %z",
    ),
    "a relaxed barrier for data": (
        lambda: good.cluster_rotation().replace("cluster  // filled", "cluster relaxed"),
        "race: .* reads %s",
    ),
    "no fence before wgmma": (
        lambda: good.wgmma().without("kernel.fence mma"),
        "without `kernel.fence mma`",
    ),
    "accumulators read early": (
        lambda: good.wgmma().without("kernel.wait mma"),
        r"reads %d\[0\], which a wgmma may still write",
    ),
    "accumulators never set": (
        lambda: good.wgmma().without(" accumulate 0 < k"),
        r"never written.* %d\[0\]",
    ),
}

STUCK = {
    "a barrier that too few reach": (
        lambda: warp("kernel.if tid.x < 32 { kernel.barrier block id 1 threads 64 }", 64),
        "divergent: not all of its threads reach it",
    ),
    "a barrier that too many reach": (
        lambda: warp("kernel.barrier block id 1 threads 64", 96),
        "divergent: .* one of 96",
    ),
    "part of a warpgroup": (
        lambda: warp("kernel.if tid.x < 64 { kernel.fence mma }", 128),
        r"divergent: thread \(64, 0, 0\)",
    ),
    "a cluster wait with no arrival": (
        lambda: good.cluster_rotation().without("kernel.barrier cluster only arrive"),
        "waits before it has arrived",
    ),
    "too many bytes expected": (
        lambda: good.tma_load().replace("expect 2048", "expect 4096"),
        "deadlock",
    ),
    "a producer with the wrong parity": (
        lambda: good.specialized_matmul().replace("parity 1 - i", "parity i"),
        "deadlock",
    ),
    "more registers than there are": (
        lambda: good.specialized_matmul().replace("increase to 208", "increase to 224"),
        "deadlock.* kernel.set_registers",
    ),
    "a wait for a block that may not have started": (
        lambda: good.serial_sum_with_tma_store().replace("= ticket", "= bid.x"),
        "deadlock, with 4 of 12 blocks resident",
    ),
}

FAULTS = {
    f"{kind}: {name}": case
    for kind, cases in {
        "bounds": BOUNDS,
        "undefined": UNDEFINED,
        "race": RACES,
        "asynchronous": ASYNCHRONOUS,
        "stuck": STUCK,
    }.items()
    for name, case in cases.items()
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_in_any_order(fault, examples):
    make, message = FAULTS[fault]
    for seed in examples(2):
        with pytest.raises(SanitizerError, match=message) as caught:
            make().launch(Simulator(seed))
        assert caught.value.where.startswith("k.mlir:")


@pytest.mark.parametrize(
    "make", [good.last_block_sums, good.serial_sum_with_tma_store, good.specialized_matmul]
)
def test_a_correct_kernel_passes_in_any_order(make, examples):
    for seed in examples(4):
        make().run(Simulator(seed))


def test_a_barrier_parts_atomics_from_reads():
    read, barrier = copy("y[0]", "r[0]"), "kernel.barrier block "
    warp(read + barrier + ADD + barrier + read).launch(Simulator())


def test_a_cluster_barrier_orders_the_memory_that_it_is_for():
    through_global_memory("kernel.barrier cluster", "32 - rank * 32").launch(Simulator())
    good.cluster_rotation().replace("cluster  // filled", "cluster for shared").run(Simulator())


def test_an_output_left_unwritten_is_caught():
    y = Simulator.empty(Array.of([64], F32), {})
    warp(copy("x[tid.x]", "y[tid.x]"), y=y).launch(Simulator())
    with pytest.raises(SanitizerError, match=r"lacks 32 of its 64 elements, the first at \[32\]"):
        Simulator.check_written(y)
    with pytest.raises(SanitizerError, match=r"never written.* %x\[32\]"):
        warp(copy("x[tid.x + 1]", "r[0]"), x=y).launch(Simulator())
    warp(copy("x[tid.x]", "y[tid.x + 32]"), y=y).launch(Simulator())
    Simulator.check_written(y)
    np.testing.assert_array_equal(y[:32], y[32:])


def through_shared_memory(s):
    tile = s.inputs[0].cache_after("shared")
    for stage in (tile, s.outputs[0]):
        stage.split(0, 32).parallelize(1, "TIDx")


@pytest.mark.parametrize(
    ("left_out", "fn", "plan", "shape", "message"),
    [
        ("insert-syncs", lambda x: x[::-1] + 1, through_shared_memory, (45,), "race"),
        ("insert-predicates", lambda x: x + 1, through_shared_memory, (45,), "out of bounds"),
        ("insert-syncs", lambda x: x.T + 1, None, (64, 64), "race"),
    ],
)
def test_a_pipeline_that_lacks_a_pass_is_caught(left_out, fn, plan, shape, message):
    x = integers(*shape)
    np.testing.assert_array_equal(fuser.jit(fn, schedule=plan, device="sim")(x), fn(x))
    pipeline = fuser.Pipeline.default().without(left_out)
    with pytest.raises(SanitizerError, match=message):
        fuser.jit(fn, schedule=plan, device="sim", pipeline=pipeline)(x)
