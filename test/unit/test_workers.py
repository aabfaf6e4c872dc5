"""Worker processes give what this process would, and no failure of theirs changes a result."""

import sys
import time

import numpy as np
import pytest

import fuser
from fuser.backend_cuda import nvrtc
from fuser.dialects.dtypes import F16
from fuser.dialects.index import symbol
from fuser.dialects.module import keep_lines
from fuser.dialects.target import DEFAULT_TARGET
from fuser.dialects.types import Array
from fuser.runtime import compile, disk, workers
from fuser.tracing import Spec, trace

FUNCTIONS = (
    lambda x: np.exp(x - x.max(-1, keepdims=True)).sum(-1),
    lambda x: np.tanh(x @ x.T),
    lambda x: x[x.argmax(0)] * np.float16(0.1),
    lambda x: -x,
)


def modules():
    x = Spec(Array.of([symbol("n", hint=64) * 4, 64], F16, align=16))
    return [trace(function, [x]).module for function in FUNCTIONS]


def build(modules, pipeline=None):
    fuser.clear_cache()
    built = compile.build_modules(modules, DEFAULT_TARGET, pipeline)
    return [(x.plan, x.sources, x.binaries) for x in built]


@pytest.fixture(scope="module")
def alone():
    return [build([module])[0] for module in modules()]


@pytest.fixture(autouse=True)
def _workers_of_its_own():
    workers.stop()
    yield
    workers.stop()


@pytest.fixture
def lowered_here(monkeypatch):
    """Lists what this process lowers. It waits until the worker has had a go at all the rest."""
    here, there = [], []
    lower_here, lower_there = workers._lower, workers._Pool._lower

    def patient(module, pipeline):
        deadline = time.monotonic() + 60
        while len(there) < len(FUNCTIONS) - 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        here.append(module)
        return lower_here(module, pipeline)

    monkeypatch.setenv("FUSER_WORKERS", "1")
    monkeypatch.setattr(workers, "_lower", patient)
    monkeypatch.setattr(
        workers._Pool, "_lower", lambda self, job: there.append(job) or lower_there(self, job)
    )
    return here


def test_a_worker_gives_the_same_plans_and_kernels(alone, lowered_here):
    assert build(modules()) == alone
    assert len(lowered_here) <= 1


def test_what_is_built_ahead_is_not_lowered_again(alone, monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "3")
    monkeypatch.delattr(workers, "_lower")
    fuser.clear_cache()
    workers.start()
    compile.build_ahead(modules(), DEFAULT_TARGET, None)
    workers.stop()
    built = compile.build_modules(modules(), DEFAULT_TARGET)
    assert [(x.plan, x.sources, x.binaries) for x in built] == alone


def test_idle_workers_end(monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "2")
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.2)
    workers.start()
    workers._pool._process.wait(60)
    assert not workers.are_running()


def test_a_worker_with_other_source_files_is_not_believed(alone, lowered_here, monkeypatch):
    monkeypatch.setattr(disk, "_SOURCE", "edited")
    assert build(modules()) == alone
    assert len(lowered_here) == len(FUNCTIONS)


@pytest.mark.parametrize("program", ["false", "no such program"])
def test_a_worker_that_does_not_start_only_costs_time(alone, program, monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "1")
    monkeypatch.setattr(sys, "executable", program)
    assert build(modules()) == alone


def test_an_error_names_the_users_line(monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "1")
    monkeypatch.setattr(nvrtc, "in_background", lambda work: None)  # No build outlives the test.
    with pytest.raises(fuser.FuserError, match=r"test_workers\.py"):
        build(modules(), fuser.Pipeline.default().without("lower-reductions"))


def test_kernels_that_name_lines_are_lowered_here(monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "1")
    monkeypatch.delattr(workers, "_Pool")
    annotated = modules()
    for module in annotated:
        keep_lines(module)
    assert all("test_workers.py" in sources[0].unit for _, sources, _ in build(annotated))


def test_a_count_of_workers_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("FUSER_WORKERS", "many")
    with pytest.raises(fuser.ArgumentError, match="FUSER_WORKERS must be a whole number"):
        build(modules())
