"""What the simulator does besides finding faults: control flow, counters and refusals."""

import numpy as np
import pytest
from support.handwritten import Kernel, blank, copy, integers, warp

from fuser.backend_sim import Simulator, Traffic
from fuser.dialects.errors import ArgumentError, IRError, ScheduleError
from fuser.dialects.module import parse
from fuser.dialects.tensor.host import functions


def test_threads_take_their_own_branches_and_trip_counts():
    text = """grid [2, 1, 1] block [5, 1, 1] {
      %sum = kernel.alloc : !tensor.array<[1], i64, local>
      %zero = scalar.index 0
      kernel.store %zero to %sum[0]
      kernel.for i < tid.x + bid.x {
        %old = kernel.load %sum[0]
        kernel.if i mod 2 == tid.x mod 2 {
          %step = scalar.index 10 * i
          %new = scalar.apply add(%old, %step)
          kernel.store %new to %sum[0]
        } else {
          %new = scalar.apply not(%old)
          kernel.store %new to %sum[0]
        }
      }
      kernel.copy 1 from %sum[0] to %y[bid.x * 5 + tid.x]
    }"""
    expected = np.zeros((2, 5), np.int64)
    for block, thread in np.ndindex(2, 5):
        for i in range(thread + block):
            old = expected[block, thread]
            expected[block, thread] = old + 10 * i if i % 2 == thread % 2 else ~old
    Kernel(text, {"y": blank(2, 5, dtype=np.int64)}, {"y": expected}).run("sim")


def test_a_guard_keeps_a_divisor_from_zero():
    kernel = warp(
        f"kernel.for i < 4 {{ kernel.if 0 < i {{ {copy('x[7 floordiv i]', 'y[i]')} }} }}", 1
    )
    kernel.launch(Simulator())
    np.testing.assert_array_equal(kernel.arrays["y"][1:4], kernel.arrays["x"][[7, 3, 2]])


def test_the_seed_draws_the_order_of_blocks():
    text = """grid [16, 1, 1] block [1, 1, 1] {
      %count = kernel.alloc : !tensor.array<[1], i32> zeroed
      %one = scalar.constant 1 : i32
      %ticket = kernel.atomic add %one to %count[0]
      kernel.store %ticket to %y[bid.x]
    }"""

    def order(seed):
        kernel = Kernel(text, {"y": blank(16, dtype=np.int32)})
        kernel.launch(Simulator(seed))
        return kernel.arrays["y"].tolist()

    assert sorted(order(0)) == list(range(16))
    assert order(0) == order(0) != order(1)


def test_a_cooperative_grid_is_resident_all_at_once():
    text = """grid [12, 1, 1] block [1, 1, 1] cooperative {
      %count = kernel.alloc : !tensor.array<[1], i32> zeroed
      %parts = kernel.alloc : !tensor.array<[12], f32>
      %one = scalar.constant 1 : i32
      kernel.copy 1 from %x[bid.x] to %parts[bid.x]
      %ticket = kernel.atomic add %one to %count[0] ordered
      kernel.spin %count[0] until 12
      kernel.copy 1 from %parts[11 - bid.x] to %y[bid.x]
    }"""
    x = integers(12, most=99)
    Kernel(text, {"x": x, "y": blank(12)}, {"y": x[::-1]}).run("sim")


def test_stores_at_indices_that_are_data_may_collide():
    body = "%i = kernel.load %at[tid.x] scalar.bind %i as i in [0, 63]" + copy("x[tid.x]", "y[i]")
    kernel = warp(body, at=np.arange(32) // 2, x=np.arange(64, dtype=np.float32))
    kernel.launch(Simulator())
    np.testing.assert_array_equal(kernel.arrays["y"][:16] // 2, np.arange(16))


@pytest.mark.parametrize(
    ("source", "target", "width", "traffic"),
    [
        ("x[tid.x]", "s[tid.x]", 1, Traffic(4, 0, 0)),
        ("x[tid.x + 1]", "s[tid.x * 2]", 1, Traffic(5, 0, 1)),
        ("x[tid.x * 2]", "s[tid.x * 2]", 2, Traffic(8, 0, 0)),
        ("x[0]", "y[tid.x * 2]", 1, Traffic(1, 8, 0)),
    ],
)
def test_sectors_and_bank_conflicts_are_counted(source, target, width, traffic):
    simulator = Simulator(count=True)
    warp(copy(source, target, width)).launch(simulator)
    assert simulator.traffic == traffic


@pytest.mark.parametrize(
    ("launch", "body", "message"),
    [
        ("grid [1, 65536, 1] block [1, 1, 1]", "", r"grid \[1, 65536, 1\] is larger"),
        ("grid [1, 1, 1] block [1, 1, 1] cluster 2", "", "sm_80 has no clusters"),
        ("grid [5, 1, 1] block [1024, 1, 1] cooperative", "", "5 blocks must all run .* 4 can"),
        (
            "grid [1, 1, 1] block [1, 1, 1]",
            "%s = kernel.alloc : !tensor.array<[50000], f32, shared> at 0",
            "200000 bytes of shared memory",
        ),
    ],
)
def test_a_launch_that_the_driver_would_refuse_is_refused(launch, body, message):
    with pytest.raises(ScheduleError, match=message):
        Kernel(f"{launch} {{ {body} }}", {}).launch(Simulator(multiprocessors=2, arch="sm_80"))


def test_a_requirement_is_checked_before_anything_runs():
    text = """tensor.symbol n in [1, 64]
      kernel.func @k(%y: !tensor.array<[n], i64>) grid [1, 1, 1] block [1, 1, 1] {
        %n = scalar.index n
        kernel.store %n to %y[n - 1]
        kernel.require n mod 4 == 0 else "4 does not divide {}" with [n]
      }"""
    kernel, y = functions(parse(text))["k"], np.zeros(8, np.int64)
    with pytest.raises(ScheduleError, match="4 does not divide 7"):
        Simulator().launch(kernel, [y[:7]], {"n": 7})
    Simulator().launch(kernel, [y], {"n": 8})
    assert y.tolist() == [0] * 7 + [8]


@pytest.mark.parametrize(
    ("body", "missing"),
    [
        ("kernel.combine [sum] (%r) over [tid.x]", "lower-reductions"),
        ("%ring = kernel.ring 2 of (%s)", "lower-rings"),
        ("kernel.producer { }", "specialize-warps"),
    ],
)
def test_an_op_that_a_pass_must_expand_names_that_pass(body, missing):
    with pytest.raises(IRError, match=missing):
        warp(body).launch(Simulator())


@pytest.mark.parametrize("options", [{"seed": -1}, {"multiprocessors": 0}, {"arch": "sm_12"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ArgumentError, match=str(*options.values())):
        Simulator(**options)
