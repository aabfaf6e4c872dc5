"""Random NumPy programs, on random layouts, compile by themselves and act as NumPy does.

`--examples N` draws N graphs in all, and `--hypothesis-seed S` draws other ones. The shards are
there so that `pytest -n` can spread a long run.
"""

import contextlib
import math

from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from support.interpreting import Interpreted
from support.random_graphs import Graph
from support.random_steps import KINDS

import fuser

SHARDS = 16
UNDECIDED = "only the layout decides"
"""The one refusal that a graph may meet. About one in a thousand does."""
SEEDS = st.integers(0, 2**32)
GRAPHS = st.builds(Graph, SEEDS, st.lists(SEEDS, min_size=1, max_size=14), st.just(KINDS))


def for_graphs(request, shard, count, compile_graph):
    def test(graph):
        try:
            graph.check(compile_graph(graph))
        except fuser.TraceError as error:
            assume(UNDECIDED not in error.message)
            raise

    options = settings(
        max_examples=count + 1, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    start = seed(f"{request.config.getoption('hypothesis_seed')} {shard}")
    start(options(given(GRAPHS)(test)))()


def test_traces(request, examples):
    def interpreted(graph):
        return Interpreted(graph.function(), *graph.inputs(), symbolic=graph.is_dynamic)

    for_graphs(request, 0, len(examples(100)), interpreted)


def pytest_generate_tests(metafunc):
    if "shard" in metafunc.fixturenames:
        metafunc.parametrize("shard", range(shards(metafunc.config)))


def shards(config):
    return SHARDS if config.getoption("examples") else 1


def test_kernels(request, examples, device, shard):
    def jitted(graph):
        place = fuser.Simulator(**graph.simulator) if device == "sim" else device
        fused = fuser.jit(graph.function(), device=place, dynamic=graph.is_dynamic)
        if graph.is_dynamic:  # The kernels that are checked may then be those made for other sizes.
            with contextlib.suppress(fuser.TraceError):
                fused(*graph.inputs(graph.growth))
        return fused

    for_graphs(request, shard, math.ceil(len(examples(30)) / shards(request.config)), jitted)
