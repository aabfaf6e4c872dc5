"""Options, markers and fixtures for all tests."""

import functools
import gc
import os
import tempfile
from unittest import mock

import pytest
from support import default_device, has_gpu

from fuser.pipelines.pipeline import Pipeline

# Or JAX would take most of the GPU's memory from the tests that run beside it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="how many cases each seeded property test draws")


def pytest_collection_finish():
    """Spares the garbage collector the objects of PyTorch and of all else that is imported."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture
def examples(request):
    """`for seed in examples(20)`: that many seeds, or as many as `--examples` asks for."""
    return lambda usual: range(request.config.getoption("examples") or usual)


@pytest.fixture
def device():
    """The value for `device=`: the GPU if there is one, else the simulator."""
    return default_device()


@pytest.fixture(autouse=True, scope="session")
def _private_cache_and_strict_passes(tmp_path_factory):
    """Gives the tests a disk cache and reproducers of their own, and verifies after every pass.

    `levels` is spared that, since it mostly lowers again what a test has just run.
    """
    run, levels = Pipeline.run, Pipeline.levels

    def quick_levels(pipeline, module):
        with mock.patch.object(Pipeline, "run", run):
            return levels(pipeline, module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
        patch.setattr(Pipeline, "run", functools.partialmethod(run, verify_each=True))
        patch.setattr(Pipeline, "levels", quick_levels)
        yield
