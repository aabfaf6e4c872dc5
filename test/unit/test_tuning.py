"""How autotuning chooses and remembers. A made-up clock stands in for the GPU's."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from support import check

import fuser
from fuser.backend_cuda.driver import OutOfMemoryError
from fuser.runtime import disk, timing, tuning
from fuser.runtime.compile import tuned


def two_kernels(x, y):
    return x.sum(1), np.maximum(y, y[::-1])


def run(gpu="one"):
    pipeline = tuned(None, SimpleNamespace(name=gpu))
    x, y = np.arange(4 * 8192).reshape(4, 8192), np.arange(3000 * 8).reshape(3000, 8)
    return check(two_kernels, x, y, pipeline=pipeline, device=fuser.Simulator(multiprocessors=2))


@pytest.fixture(autouse=True)
def races(tmp_path, monkeypatch):
    """The candidates of each race. The last one wins the first race, and the default the others."""
    found = []

    def clock(executables, symbols, device):
        found.append([e.sources[0].text for e in executables])
        return [100.0] * (len(executables) - 1) + [50.0 if len(found) == 1 else 99.5]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(timing, "microseconds", clock)
    monkeypatch.setattr(tuning, "VARIANTS", 3)
    return found


def test_each_kernel_gets_its_own_winner_which_is_remembered_for_that_gpu(races, capsys):
    cuda = run().cuda
    first, second = races
    assert first[-1] in cuda
    assert second[0] in cuda
    assert len(set(first)) == len(first)
    assert "autotuning" in capsys.readouterr().err
    records = [json.loads(disk.read(path.name)) for path in disk.folder().iterdir()]
    assert {"format": 1, "variant": 0} in records
    run(gpu="another")
    assert len(races) == 4


def test_without_memory_to_time_in_the_default_runs_and_nothing_is_remembered(monkeypatch):
    def refuse(*arguments):
        raise OutOfMemoryError("cuMemAlloc failed")

    monkeypatch.setattr(timing, "microseconds", refuse)
    assert len(run().kernels) == 2
    assert not disk.folder().exists()
