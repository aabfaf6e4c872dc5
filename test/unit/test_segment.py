"""Where `segment` cuts, and that the pieces compute what the whole did.

Sizes are symbols with large hints: the cost model sees big arrays, and the interpreter small ones.
"""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, randn, widen

from fuser.dialects.dtypes import BY_NUMPY
from fuser.dialects.index import symbol
from fuser.dialects.op import walk
from fuser.dialects.tensor.host import CallOp, EmptyOp, FreeOp, KernelOp, entry_point
from fuser.dialects.tensor.interpreter import interpret
from fuser.dialects.types import Array, array_of
from fuser.pipelines.pipeline import Pipeline
from fuser.tracing import Spec, leaves, trace

BF16 = ml_dtypes.bfloat16
M, N = 7, 11
"""Extents that stand for large ones."""
LARGE = {M: symbol("m", 2, 1 << 20, 8192), N: symbol("n", 2, 1 << 20, 4096)}


def segment(fn, *args):
    """The segmented program of `fn`, once its results and updates are checked against NumPy's."""
    arrays = [Array.of([LARGE.get(n, n) for n in a.shape], BY_NUMPY[a.dtype]) for a in args]
    traced = trace(fn, [*map(Spec, arrays)])
    module = Pipeline.parse("clean-up,segment").run(traced.module, verify_each=True)
    exact = [widen(arg) for arg in args]
    expected = [result for result in leaves(fn(*exact)) if result is not None]
    results = interpret(module, [*args, *traced.constants])
    for actual, wanted in zip([*results, *args], [*expected, *exact], strict=True):
        assert_close(actual, wanted, reduction=M * N, through=args[0].dtype)
    return module


def launches(module):
    return len(walk(module, CallOp))


def temporaries(module):
    return [array_of(free.array) for free in walk(module, FreeOp)]


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def norm_backward(x, dy):
    return dy - x * (dy * x).mean(-1, keepdims=True), (dy * x).sum(0), dy.sum(0)


def group_norm(x):
    return layer_norm(x.reshape(x.shape[0], 2, -1)).reshape(x.shape) * x[0, :, :1]


def cross_entropy(x, target):
    shifted = x - x.max(-1, keepdims=True)
    logp = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return np.take_along_axis(logp, target[:, None], -1), np.exp(logp)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: softmax(layer_norm(x)), [randn(M, N)]),
        (lambda x: softmax(x, 0), [randn(M, N)]),
        (lambda x: (x.max(1), x.sum(1), np.tanh(x)), [randn(M, N)]),
        (lambda x: x + x.T, [randn(M, M)]),
        (norm_backward, [randn(M, N), randn(M, N, seed=1)]),
        (group_norm, [randn(M, 4, N)]),
        (cross_entropy, [randn(M, N), np.arange(M)]),
    ],
)
def test_one_kernel(fn, args):
    module = segment(fn, *args)
    assert launches(module) == 1 and not temporaries(module)


def test_a_transposed_result_leaves_the_reduction():
    module = segment(lambda x: layer_norm(x).T.copy(), randn(M, N))
    assert launches(module) == 2 and all(array.rank == 1 for array in temporaries(module))


def test_a_cheap_producer_is_recomputed():
    def fn(x):
        y = x * 2 + 1
        return y - y.sum(0) - y.sum(1, keepdims=True)

    assert all(array.rank == 1 for array in temporaries(segment(fn, randn(M, N))))


def test_a_producer_of_many_inputs_is_stored():
    def fn(a, b, c, d):
        y = a * b + c * d
        return y - y.sum(1)

    module = segment(fn, *(randn(M, M, seed=seed) for seed in range(4)))
    assert launches(module) == 2
    assert sorted(array.rank for array in temporaries(module)) == [1, 2]


def test_a_costly_table_is_computed_once():
    def fn(x, angle):
        return x * np.tan(np.sin(angle) ** np.cosh(angle).round())

    module = segment(fn, randn(64, M, N), randn(M, N))
    assert [array.rank for array in temporaries(module)] == [2]


def test_a_matmul_keeps_its_epilogue_and_not_its_prologue():
    def fn(a, w, bias):
        return np.maximum(np.tanh(a) @ w.T + bias, 0)

    module = segment(fn, randn(M, N, dtype=BF16), randn(N, N, dtype=BF16), randn(N, dtype=BF16))
    assert launches(module) == 2
    assert [array.dtype.name for array in temporaries(module)] == ["bf16"]


def test_two_matmuls_that_share_an_operand():
    def fn(a, gate, up):
        return np.tanh(a @ gate.T) * (a @ up.T)

    gate, up = (randn(N, N, dtype=BF16, seed=seed) for seed in range(2))
    assert launches(segment(fn, randn(M, N, dtype=BF16), gate, up)) == 1


def test_a_matmul_is_stored_narrow_for_a_reduction():
    module = segment(lambda a, w: (a @ w).max(0), randn(M, N, dtype=BF16), randn(N, N, dtype=BF16))
    assert [array.dtype.name for array in temporaries(module)] == ["bf16"]


def test_layers_share_kernels_and_free_their_intermediates():
    def fn(x, w):
        for _ in range(12):
            x = softmax(x @ w)
        return x

    module = segment(fn, randn(M, N), randn(N, N))
    assert (launches(module), len(walk(module, KernelOp))) == (24, 2)
    steps = [
        isinstance(op, EmptyOp) - isinstance(op, FreeOp) for op in entry_point(module).body.ops
    ]
    assert np.cumsum(steps).max() == 2


def test_many_siblings_share_their_reads():
    module = segment(lambda x: [np.maximum(x, i / 40).sum(1) for i in range(40)], randn(M, N))
    assert 1 < launches(module) <= 5


def test_small_unrelated_results_share_a_launch():
    def fn(x, a, b):
        return a * 2, softmax(x), b + 1

    assert launches(segment(fn, randn(M, N), randn(N), randn(3, 5))) == 2


def test_a_long_chain_is_cut_into_few_kernels():
    def fn(x):
        for _ in range(400):
            x = np.tanh(x + 1)
        return x

    assert 2 <= launches(segment(fn, randn(M, N))) <= 4


def test_an_intermediate_has_the_layout_of_its_input():
    def fn(a, b, c, d):
        y = a.T * b.T + c.T * d.T
        return y - y.sum(1)

    module = segment(fn, *(randn(M, M, seed=seed) for seed in range(4)))
    assert [array.strides[0] for array in temporaries(module) if array.rank == 2] == [1]


def step(p, m, g):
    m *= 0.9
    m += g
    p -= 0.1 * m


def through_a_view(x):
    x.reshape(-1)[:] *= 2


def half(x):
    x[:, :4] += 1


def one_row(cache, new):
    cache[3] = new


def centre(x):
    x -= x.mean(1, keepdims=True)


def swap(x, y):
    x[...], y[...] = y.copy(), x.copy()


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (step, [(M, N)] * 3),
        (through_a_view, [(M, N)]),
        (half, [(M, 8)]),
        (one_row, [(64, N), (N,)]),
        (centre, [(M, N)]),
        (swap, [(M, N)] * 2),
    ],
)
def test_an_update_in_place_needs_no_temporary(fn, shapes):
    module = segment(fn, *(randn(*shape, seed=seed) for seed, shape in enumerate(shapes)))
    assert launches(module) == 1 and not temporaries(module)


def test_an_update_that_others_read_waits_for_them():
    def scaled(x, s):
        s += 1
        return x * s

    def transposed(x):
        x += x.T.copy()

    assert launches(segment(scaled, randn(M, N), np.array(2, np.float32))) == 2
    assert [array.rank for array in temporaries(segment(transposed, randn(M, M)))] == [2]
