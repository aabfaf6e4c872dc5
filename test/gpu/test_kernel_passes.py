"""The passes of the kernel level, run on kernels that are written by hand."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest
from support.handwritten import Kernel, blank, integers

import fuser
from fuser.dialects.errors import ScheduleError
from fuser.dialects.module import to_text
from fuser.pipelines.pipeline import Pipeline
from fuser.runtime.compile import compile_module

BF16 = ml_dtypes.bfloat16
PASSES = Pipeline.parse(
    "unswitch,vectorize,lower-async-copies,circular-buffer,"
    "allocate-shared,insert-syncs,hoist-scalars"
)


@dataclasses.dataclass
class Lowered:
    text: str

    @property
    def widths(self):
        return sorted(int(n) for n in re.findall(r"kernel\.(?:copy|cp_async) (\d+)", self.text))

    @property
    def barriers(self):
        return self.text.count("kernel.barrier")


@pytest.fixture
def run(device):
    def lower_and_run(body, expected, threads=32, grid=1, **arrays):
        """Lowers a kernel, and checks that it leaves `expected` in y."""
        y = arrays.setdefault("y", blank(*expected.shape, dtype=expected.dtype))
        block = [*np.atleast_1d(threads).tolist(), 1, 1][:3]
        module = Kernel(f"grid [{grid}, 1, 1] block {block} {{ {body} }}", arrays).module()
        PASSES.run(module)
        text = to_text(module)
        compile_module(module, device, Pipeline())(*arrays.values())
        np.testing.assert_array_equal(y.astype(np.float64), expected.astype(np.float64))
        return Lowered(text)

    return lower_and_run


def alloc(name, size, memory="shared", dtype="f32", stages=1):
    return f"%{name} = kernel.alloc : !tensor.array<[{size}], {dtype}, {memory}> stages {stages}\n"


def move(source, target, mask="true", via=""):
    move.count = getattr(move, "count", 0) + 1
    return f"""%t{move.count} = kernel.load %{source} if {mask}
               kernel.store %t{move.count} to %{target} {via and "via cp.async"}\n"""


def lanes(count, body, guard="true"):
    return f"kernel.for v < {count} as vectorize {{ kernel.if {guard} {{ {body} }} }}\n"


def negate(source, target):
    return f"""%a = kernel.load %{source}
               %b = scalar.apply neg(%a)
               kernel.store %b to %{target}\n"""


@pytest.mark.parametrize("n", [128, 124, 125, 3])
def test_a_ragged_vector_falls_back_to_scalars(run, n):
    x, at = integers(n), "tid.x * 4 + v"
    low = run(lanes(4, negate(f"x[{at}]", f"y[{at}]"), f"{at} < {n}"), -x, x=x)
    assert low.widths == ([4, 4] if n > 3 else [])
    assert ("else" in low.text) == (n == 125)


@pytest.mark.parametrize(
    ("index", "widths"),
    [
        ("tid.x * 8 + v", [4, 4]),
        ("tid.x * 8 + v + 2", [2, 2, 4]),
        ("tid.x * 8 + v + 3", [1, 1, 2, 4]),
        ("tid.x * 6 + v", [2, 2, 2, 2]),
        ("tid.x * 7 + v", []),
        ("tid.x * 8 + 7 - v", [4, 4]),
        ("(tid.x * 8 + v) floordiv 2", [4]),
        ("tid.x * 8 + xor(v, 1)", [4, 4]),
        ("tid.x * 16 + v * 2", []),
        ("tid.x", []),
    ],
)
def test_each_load_is_as_wide_as_its_address_allows(run, index, widths):
    x = integers(512, most=999)
    python = index.replace("tid.x", "t").replace("floordiv", "//")
    t, v = np.ogrid[:32, :8]
    at = eval(python, {"t": t, "v": v, "xor": np.bitwise_xor}) + 0 * v
    low = run(lanes(8, negate(f"x[{index}]", "y[tid.x * 8 + v]")), -x[at], x=x)
    assert low.widths == sorted([*widths, 4, 4])


@pytest.mark.parametrize("dtype", [BF16, np.int8])
@pytest.mark.parametrize("spare", [0, 3])
def test_small_elements_at_any_address_are_shifted_out_of_vectors(run, dtype, spare):
    width = 16 // np.dtype(dtype).itemsize
    x = integers(31 * 17 + 1 + width + spare, dtype=dtype, most=99)
    body = negate(f"x[tid.x * 17 + v + {1 + spare}]", f"y[tid.x * {width} + v]")
    at = np.arange(32)[:, None] * 17 + np.arange(width) + 1 + spare
    low = run(lanes(width, body), -x[at], x=x)
    assert low.widths == [width] * 3
    assert "kernel.shift" in low.text


def test_lanes_that_do_not_wrap_share_a_division(run):
    w, at = integers(515, dtype=BF16, most=99), "tid.x * 8 + v"
    low = run(lanes(8, move(f"w[({at}) mod 515]", f"y[{at}]")), np.resize(w, 2048), 256, w=w)
    assert low.widths == [8, 8, 8]


def test_interleaved_accesses_share_their_copies(run):
    x, at = integers(32, 2, 2, most=99), "tid.x * 4 + v * 2"
    body = move(f"x[{at}]", f"y[{at} + 1]") + move(f"x[{at} + 1]", f"y[{at}]")
    assert run(lanes(2, body), x[..., ::-1], x=x).widths == [4, 4]


@pytest.mark.parametrize("n", [128, 126])
def test_lanes_that_take_turns_share_their_copies(run, n):
    x, at = integers(n, most=99), "tid.x * 4 + v"
    body = f"""%p = kernel.load %x[{at} + 1] if v mod 2 < 1 and {at} < {n}
               %q = kernel.load %x[{at} - 1] if 0 < v mod 2 and {at} < {n}
               %r = scalar.apply add(%p, %q)
               kernel.store %r to %y[{at}]"""
    expected = np.pad(x[np.arange(n) ^ 1], (0, 128 - n))
    assert run(lanes(4, body), expected, x=x).widths == [4, 4]


def test_an_update_in_place_is_vectorized(run):
    y = integers(128)
    assert run(lanes(4, negate("y[tid.x * 4 + v]", "y[tid.x * 4 + v]")), -y, y=y).widths == [4, 4]


def test_a_lane_sees_what_the_lane_before_stored(run):
    y = integers(32, 8)
    expected = y.copy()
    expected[:, :5] = y[:, :1] * [1, -1, 1, -1, 1]
    low = run(lanes(4, negate("y[tid.x * 8 + v]", "y[tid.x * 8 + v + 1]")), expected, y=y)
    assert low.widths == []


@pytest.mark.parametrize("split", [64, 62])
def test_both_sides_of_a_concatenation_are_vectorized(run, split):
    a, b, at = integers(split), integers(128 - split, most=9), "tid.x * 4 + v"
    body = f"""%p = kernel.load %a[{at}] if {at} < {split}
               %q = kernel.load %b[{at} - {split}] if {split - 1} < {at}
               %r = scalar.apply add(%p, %q)
               kernel.store %r to %y[{at}]"""
    low = run(lanes(4, body), np.concatenate([a, b]), a=a, b=b)
    assert low.widths == ([4, 4, 4] if split == 64 else [2, 2, 4, 4])


def test_a_masked_lane_spares_an_element_that_another_lane_reads(run):
    x = integers(64)
    body = move("x[tid.x * 2 + v floordiv 2]", "y[tid.x * 4 + v]", "v mod 2 < 1")
    run(lanes(4, body), np.stack([x, 0 * x], -1).ravel(), x=x)


def test_a_gathered_row_is_vectorized(run):
    table, ids = integers(5, 128), np.array([4, 0, 9, 2])
    body = "%id = kernel.load %ids[bid.x] scalar.bind %id as row in [-100, 100]\n"
    at, mask = "tid.x * 4 + v", "-1 < row and row < 5"
    body += move(f"x[row * 128 + {at}]", f"y[bid.x * 128 + {at}]", mask)
    expected = np.pad(table, [(0, 5), (0, 0)])[ids]
    assert run(lanes(4, body), expected, grid=4, x=table, ids=ids).widths == [4]


@pytest.mark.parametrize("dtype", [BF16, np.float16, ml_dtypes.float8_e4m3fn])
def test_narrow_floats_are_rounded_in_pairs(run, dtype):
    x = integers(256, dtype=dtype)
    low = run(lanes(8, negate("x[tid.x * 8 + v]", "y[tid.x * 8 + v]")), -x, x=x)
    assert low.widths == [8, 8]
    assert "kernel.pack 8" in low.text


def test_lanes_accumulate_in_order(run):
    x = integers(32, 8)
    body = f"""{alloc("sum", 1, "local")}
      %zero = scalar.constant 0.0 : f32
      kernel.store %zero to %sum[0]
      {lanes(8, '''%a = kernel.load %x[tid.x * 8 + v]
                   %b = kernel.load %sum[0]
                   %c = scalar.apply sub(%a, %b)
                   kernel.store %c to %sum[0]''')}
      {move("sum[0]", "y[tid.x]")}"""  # fmt: skip
    assert run(body, x @ np.float32([-1, 1] * 4), x=x).widths == [4, 4]


def reverse(buffer="s", row="0"):
    fill = move(f"x[{row} * 512 + tid.x]", f"{buffer}[tid.x]")
    return fill + move(f"{buffer}[511 - tid.x]", f"y[{row} * 512 + tid.x]")


def test_a_thread_needs_no_barrier_for_its_own_elements(run):
    x = integers(3, 128)
    fill = lanes(4, move("x[i * 128 + tid.x * 4 + v]", "s[tid.x * 4 + v]"))
    use = move("s[tid.x * 4 + 3 - j]", "y[i * 128 + tid.x * 4 + 3 - j]")
    body = alloc("s", 128) + f"kernel.for i < 3 {{ {fill} kernel.for j < 4 {{ {use} }} }}"
    assert run(body, x, x=x).barriers == 0


def test_a_back_edge_gets_a_barrier(run):
    x = integers(3, 512, most=99)
    body = alloc("s", 512) + f"kernel.for i < 3 {{ {reverse(row='i')} }}"
    assert run(body, x[:, ::-1], 512, x=x).barriers == 2


def test_alternating_slots_need_one_barrier(run):
    x = integers(5, 64, most=99)
    fill = move("x[i * 64 + tid.x]", "s[i mod 2 * 64 + tid.x]")
    use = move("s[i mod 2 * 64 + 63 - tid.x]", "y[i * 64 + tid.x]")
    low = run(alloc("s", 128) + f"kernel.for i < 5 {{ {fill} {use} }}", x[:, ::-1], 64, x=x)
    assert low.barriers == 1


def test_reused_bytes_get_a_barrier(run):
    x = integers(2, 512, most=99)
    body = alloc("s", 512) + alloc("t", 512) + reverse() + reverse("t", "1")
    low = run(body, x[:, ::-1], 512, x=x)
    assert low.text.count("at 0") == 2
    assert low.barriers == 3


def test_a_barrier_in_a_loop_that_may_not_run_is_not_relied_on(run):
    x = integers(2, 64, most=99)
    body = f"""{alloc("s", 64)} {move("x[bid.x * 64 + tid.x]", "s[tid.x]")}
      kernel.for i < bid.x {{ kernel.barrier block }}
      {move("s[63 - tid.x]", "y[bid.x * 64 + tid.x]")}"""
    assert run(body, x[:, ::-1], 64, 2, x=x).barriers == 2


def test_no_bytes_change_hands_where_threads_diverge(run):
    x = integers(512)
    body = f"""{alloc("s", 512)} {alloc("t", 512)} {alloc("r", 1, "local")}
      {move("x[tid.x]", "s[tid.x]")}
      kernel.if tid.x < 500 {{ {move("s[511 - tid.x]", "r[0]")} {move("r[0]", "t[tid.x]")} }}
      kernel.if tid.x < 500 {{ {move("t[499 - tid.x]", "y[tid.x]")} }}"""
    assert "at 2048" in run(body, x[12:], 512, x=x).text


def test_an_exchange_that_only_some_threads_reach_is_refused(run):
    body = alloc("s", 512) + f"kernel.if tid.x < 500 {{ {reverse()} }}"
    with pytest.raises(ScheduleError, match=r"through `s` under `tid\.x < 500`"):
        run(body, integers(512), 512, x=integers(512))


def test_ownership_stays_a_branch_and_the_mask_fills_with_zeros(run):
    x = integers(90)
    body = f"""{alloc("s", 96)}
      kernel.if tid.y == 0 {{ {move("x[tid.x]", "s[tid.x]", "tid.x < 90", via="cp.async")} }}
      {move("s[tid.x]", "y[tid.y * 96 + tid.x]")}"""
    low = run(body, np.tile(np.pad(x, (0, 6)), 2), (96, 2), x=x)
    assert (low.widths, low.barriers) == ([1], 1)


def test_a_wait_leaves_later_copies_pending(run):
    x = integers(2, 32)
    fills = move("x[tid.x]", "s[tid.x]", via=1) + move("x[32 + tid.x]", "t[tid.x]", via=1)
    uses = move("s[31 - tid.x]", "y[tid.x]") + move("t[31 - tid.x]", "y[32 + tid.x]")
    low = run(alloc("s", 32) + alloc("t", 32) + fills + uses, x[:, ::-1], x=x)
    assert "kernel.wait copy pending 1" in low.text


def test_a_copy_ends_before_its_source_is_overwritten(run):
    y = integers(2, 32)
    body = f"""{alloc("s", 32)} {move("y[tid.x]", "s[tid.x]", via=1)}
      {move("y[32 + tid.x]", "y[tid.x]")} {move("s[tid.x]", "y[32 + tid.x]")}"""
    text = run(body, y[::-1].copy(), y=y).text
    assert text.index("kernel.wait") < text.index("kernel.store")


@pytest.mark.parametrize("n", [1, 2, 3, 7])
@pytest.mark.parametrize("how", ["async", "shared", "local"])
def test_a_ring_works_for_any_trip_count(run, how, n):
    x = integers(2, n, 32, 4, most=99)
    row, own = f"(o * {n} + i) * 128", "" if how == "local" else "tid.x * 4 + "
    fill = lanes(4, move(f"x[{row} + tid.x * 4 + v]", f"s[{own}v]", via=how == "async" or ""))
    theirs = own and "(31 - tid.x) * 4 + "
    use = lanes(4, negate(f"s[{theirs}v]", f"y[{row} + tid.x * 4 + v]"))
    ring = alloc("s", 128 if own else 4, "shared" if own else "local", stages=3)
    body = f"{ring} kernel.for o < 2 {{ kernel.for i < {n} {{ {fill} {use} }} }}"
    low = run(body, -x[:, :, ::-1] if own else -x, x=x)
    assert low.barriers <= (3 if own else 0)


@pytest.mark.parametrize("stages", [(2, 4), (3, 3), (4, 1)])
def test_rings_of_different_depths_share_a_loop(run, stages):
    x, w = integers(6, 32), integers(6, 32, most=9)
    body = f"""{alloc("s", 32, stages=stages[0])} {alloc("t", 32, stages=stages[1])}
      kernel.for i < 6 {{
        {move("x[i * 32 + tid.x]", "s[tid.x]", via=1)} {move("w[i * 32 + tid.x]", "t[tid.x]", via=1)}
        %a = kernel.load %s[31 - tid.x]
        %b = kernel.load %t[tid.x]
        %c = scalar.apply add(%a, %b)
        kernel.store %c to %y[i * 32 + tid.x]
      }}"""  # noqa: E501
    assert run(body, x[:, ::-1] + w, x=x, w=w).barriers == 1


def test_a_ring_that_is_made_from_what_its_loop_writes_is_refused(run):
    body = f"""{alloc("s", 32)} {alloc("r", 1, "local", stages=2)}
      kernel.for i < 4 {{
        {move("x[i * 32 + tid.x]", "s[tid.x]")} {move("s[tid.x]", "r[0]")}
        {move("r[0]", "y[i * 64 + tid.x]")} {move("s[tid.x]", "y[i * 64 + 32 + tid.x]")}
      }}"""
    with pytest.raises(ScheduleError, match="`r` cannot be a circular buffer: it is made from `s`"):
        run(body, integers(4, 64), x=integers(4, 32))


def test_threads_that_share_memory_unswitch_together(run):
    x, at = integers(100), "bid.x * 64 + j * 32 + tid.x"
    body = f"""{alloc("s", 32)}
      kernel.for j < 2 as unswitch {{
        {move(f"x[{at}]", "s[tid.x]", f"{at} < 100")}
        kernel.if {at} < 100 {{ {move("s[xor(tid.x, 1)]", f"y[{at}]")} }}
      }}"""
    assert "kernel.if bid.x < 1" in run(body, x[np.arange(100) ^ 1], grid=2, x=x).text


def test_a_guarded_load_does_not_leave_its_guard(run):
    x = integers(3)
    body = f"""kernel.for j < 2 {{ kernel.if tid.x * 2 + j < 6 {{
      {move("x[tid.x]", "y[tid.x * 2 + j]")}
    }} }}"""
    run(body, x.repeat(2), x=x)


def gathered_by_tma(launch, body):
    """Copies into y the rows of x that `rows` names. `body` puts them in the shared buffer s."""
    x, rows = integers(8, 512, most=99), np.array([5, 2], np.int32)
    arrays = {"x": x, "rows": rows, "y": blank(2, 512)}
    module = Kernel(f"grid [1, 1, 1] {launch} {{ {body} }}", arrays).module()
    Pipeline.parse("finish").run(module)
    return module, arrays, x[rows]


def tma_row(own, start):
    return f"""%row = kernel.load %rows[{own}]
      scalar.bind %row as row in [0, 7]
      kernel.for j < 512 as bulk {{
        %v = kernel.load %x[row * 512 + j]
        kernel.store %v to %s[{start} + j] via tma at [j] in [512] by [1]
      }}
      {move(f"s[{start} + tid.x]", f"y[{own} * 512 + tid.x]")}"""


def test_a_row_that_each_block_looks_up_for_itself_is_not_multicast(device):
    body = alloc("s", 512) + tma_row("rank", 0)
    module, arrays, expected = gathered_by_tma("block [512, 1, 1] cluster 2", body)
    compile_module(module, device, Pipeline())(*arrays.values())
    np.testing.assert_array_equal(arrays["y"], expected)


def test_tma_refuses_rows_that_each_thread_looks_up_for_itself():
    with pytest.raises(ScheduleError, match="one thread knows where its whole tile lies"):
        gathered_by_tma("block [512, 2, 1]", alloc("s", 1024) + tma_row("tid.y", "tid.y * 512"))


@pytest.mark.parametrize(
    "steps",
    [
        lambda total: total.merge(0).reverse(0).parallelize(0, "TIDx"),
        lambda total: total.merge(0).parallelize(0, "TIDx").cache_before(),
        lambda total: total.split(1, 4).rfactor([2]).reset_loops(),
    ],
)
def test_loops_that_cannot_be_run_are_blamed_on_the_schedule(steps):
    fused = fuser.jit(lambda x: x.sum(1), schedule=lambda s: steps(s.reductions[0]), device="sim")
    with pytest.raises(ScheduleError, match="after merging a kept axis with a reduced one"):
        fused.lower(integers(4, 8))


def test_tma_refuses_such_rows_also_if_they_pass_through_registers():
    looked_up = alloc("own", 1, "local", "i32") + move("rows[tid.y]", "own[0]")
    row = tma_row("tid.y", "tid.y * 512").replace("%rows[tid.y]", "%own[0]")
    with pytest.raises(ScheduleError, match="one thread knows where its whole tile lies"):
        gathered_by_tma("block [512, 2, 1]", alloc("s", 1024) + looked_up + row)
