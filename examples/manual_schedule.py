"""Schedules a transpose by hand, through shared memory, and counts its traffic in the simulator."""

import numpy as np

import fuser


def transpose(x):
    return x.T.copy()


def direct(s):
    s.outputs[0].parallelize(0, "BIDx").parallelize(1, "TIDx")


def tiled(s):
    tile = s.inputs[0].cache_after("shared")
    # The tile's axes are those of x, so its blocks are bound the other way round.
    for stage, (outer, inner) in ((tile, ("BIDx", "BIDy")), (s.outputs[0], ("BIDy", "BIDx"))):
        stage.split(1, 32).split(0, 32).reorder([0, 2, 1, 3])
        stage.parallelize(0, outer).parallelize(1, inner).parallelize(3, "TIDx")


x = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
for plan in (direct, tiled):
    simulator = fuser.Simulator(count=True)
    y = fuser.jit(transpose, schedule=plan, device=simulator)(x)
    np.testing.assert_array_equal(y, x.T)
    print(f"{plan.__name__}: {simulator.traffic}")
