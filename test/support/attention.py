"""Attention as people write it in NumPy, and random variants of it."""

import dataclasses

import ml_dtypes
import numpy as np
from support.running import build, has_gpu
from xdsl.passes import ModulePass

import fuser
from fuser.dialects.index import estimate
from fuser.dialects.op import walk
from fuser.dialects.target import TARGETS, Target, set_target
from fuser.dialects.tensor.host import EmptyOp
from fuser.dialects.types import array_of
from fuser.runtime.compile import find_device


def wide(x):
    return x if x.dtype == np.float64 else x.astype(np.float32)


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def grouped(x, q):
    return np.repeat(x, q.shape[1] // x.shape[1], 1)


def scores(q, k):
    return wide(q @ grouped(k, q).swapaxes(-1, -2)) * q.shape[-1] ** -0.5


def distance(s):
    """How far each key lies behind each query, if the last query sees the last key."""
    rows, columns = s.shape[-2:]
    return np.arange(rows)[:, None] + (columns - rows) - np.arange(columns)


def attend(s, v):
    return softmax(s).astype(v.dtype) @ grouped(v, s)


def divided_last(s, v):
    e = np.exp(s - s.max(-1, keepdims=True))
    return wide(e.astype(v.dtype) @ grouped(v, s)) / e.sum(-1, keepdims=True)


def by_log_sum_exp(s, v):
    top = s.max(-1, keepdims=True)
    logarithm = top + np.log(np.exp(s - top).sum(-1, keepdims=True))
    return np.einsum(
        "bhij,bhje->bhie", np.exp(s - logarithm).astype(v.dtype), grouped(v, s)
    ), logarithm


def with_a_sink(s, v):
    top = np.maximum(s.max(-1, keepdims=True), 0.5)
    e = np.exp(s - top)
    return (e / (e.sum(-1, keepdims=True) + np.exp(0.5 - top))).astype(v.dtype) @ grouped(v, s)


def without_softmax(s, v):
    return (1 / (1 + np.exp(4 - s))).astype(v.dtype) @ grouped(v, s)


SPELLINGS = (attend, attend, divided_last, by_log_sum_exp, with_a_sink, without_softmax)
CHANGES = (
    lambda s, data: s,
    lambda s, data: 5 * np.tanh(s / 5),
    lambda s, data: s - data["slopes"][:, None, None] * np.abs(distance(s)).astype(np.float32),
    lambda s, data: s + wide(data["bias"]),
)
MASKS = (
    lambda s, data: s,
    lambda s, data: np.where(distance(s) >= 0, s, -np.inf),
    lambda s, data: np.where((distance(s) < 0) | (distance(s) > 70), -np.inf, s),
    lambda s, data: s + np.where(distance(s) >= 0, 0, -np.inf).astype(np.float32),
    lambda s, data: np.where(distance(s) < s.shape[-1] - s.shape[-2], np.float32(-1e9), s),
    lambda s, data: np.where(data["queries"][:, None] == data["keys"], s, -np.inf),
    lambda s, data: np.where(
        np.arange(s.shape[-1]) < data["lengths"][:, None, None, None], s, -np.inf
    ),
    lambda s, data: np.where((distance(s) % 3 == 0) | (distance(s) < 5), s, -np.inf),
)


@dataclasses.dataclass(frozen=True)
class Retarget(ModulePass):
    name = "retarget"
    target: Target

    def apply(self, ctx, module):
        set_target(module, self.target)


def as_on(arch="sm_90", multiprocessors=4):
    """Options of `fuser.jit` for the code of another GPU, which then runs on the one at hand.

    A few multiprocessors make small problems take the paths of large ones.
    """
    if not has_gpu():
        return {"device": fuser.Simulator(arch=arch, multiprocessors=multiprocessors)}
    other = dataclasses.replace(TARGETS[arch], multiprocessors=multiprocessors)
    passes = Retarget(other), *fuser.Pipeline.default().passes, Retarget(find_device("cuda").target)
    return {"device": "cuda", "pipeline": fuser.Pipeline(passes)}


def largest_temporary(lowered):
    """The elements of the largest array that the program allocates, for the sizes of this call."""
    return max(estimate(array_of(op.result).size) for op in walk(lowered.module, EmptyOp))


def compare(fn, *args, tolerance=None, **options):
    """Runs `fn`, and compares it with NumPy in float64. A NaN must be where NumPy has one."""
    __tracebackhide__ = True
    floats = [x for x in args if isinstance(x, np.ndarray) and x.dtype.kind in "fV"]
    tolerance = tolerance or 4 * float(ml_dtypes.finfo(floats[0].dtype).eps) + 2e-5
    exact = [x.astype(np.float64) if any(x is y for y in floats) else x for x in args]
    fused = fuser.jit(fn, **(options or as_on()))
    with np.errstate(all="ignore"):
        pairs = [r if isinstance(r, tuple) else (r,) for r in (fused(*args), fn(*exact))]
    for got, want in zip(*pairs, strict=True):
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=tolerance * scale)
    lowered = fused.lower(*args)
    assert not any(binary.serializes for binary in build(lowered))
    return lowered


def operands(draw, batch, heads, shared, queries, keys, depth, width, dtype=np.float16):
    shapes = (heads, queries, depth), (shared, keys, depth), (shared, keys, width)
    return [draw.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def _strided(draw, x):
    """The same values, laid out as models and slices leave them."""
    match draw.integers(5):
        case 0:
            return np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)
        case 1:
            return np.ascontiguousarray(x.swapaxes(2, 3)).swapaxes(2, 3)
        case 2:
            return np.pad(x, [(0, 0)] * 3 + [(start := draw.choice([1, 2, 8]), 0)])[..., start:]
    return x


def _data(draw, batch, heads, queries, keys, dtype):
    """What `CHANGES` and `MASKS` read."""
    return {
        "slopes": draw.random(heads, np.float32) / 8,
        "bias": draw.standard_normal((heads, queries, keys)).astype(dtype),
        "queries": np.arange(queries) * 3 // queries,
        "keys": np.arange(keys) * 3 // keys,
        "lengths": draw.integers(1, keys + 1, batch).astype(np.int32),
    }


def random_variant(seed, largest=200):
    """A function, its arguments, and the options of `fuser.jit`."""
    draw = np.random.default_rng(seed)
    spell, change, mask = (
        table[draw.integers(len(table))] for table in (SPELLINGS, CHANGES, MASKS)
    )
    batch, shared, group = draw.integers(1, 3, 3).tolist()
    queries, keys = (
        int(draw.choice([n, n, n // 64 * 64 + 64])) for n in draw.integers(2, largest, 2)
    )
    if draw.random() < 0.2:
        queries, keys = int(draw.integers(1, 4)), keys + 600
    depth, width = draw.choice([8, 16, 24, 40, 64, 64, 80, 128, 256], 2).tolist()
    dtype = [np.float16, ml_dtypes.bfloat16, np.float32][draw.choice(3, p=[0.5, 0.42, 0.08])]
    heads = shared * group
    q, k, v = operands(draw, batch, heads, shared, queries, keys, depth, width, dtype)
    data = _data(draw, batch, heads, queries, keys, dtype)

    def variant(q, k, v, *extra):
        given = dict(zip(data, extra, strict=True))
        return spell(mask(change(scores(q, k), given), given), v)

    options = as_on(
        draw.choice(["sm_90", "sm_90", "sm_80", "sm_89"]).item(), int(draw.choice([2, 8, 64]))
    )
    return variant, [*(_strided(draw, x) for x in (q, k, v)), *data.values()], options


def random_sum_over_heads(seed):
    """Like `random_variant`, for what attention's backward pass does with grouped heads."""
    draw = np.random.default_rng(seed)
    change, mask = (table[draw.integers(len(table))] for table in (CHANGES, MASKS))
    batch, shared, group = (int(draw.integers(least, least + 2)) for least in (1, 1, 2))
    queries, keys = (int(draw.choice([n, n, 192, 256])) for n in draw.integers(130, 270, 2))
    depth, width = draw.choice([16, 40, 64, 128], 2).tolist()
    dtype = [np.float16, ml_dtypes.bfloat16, np.float32][draw.choice(3, p=[0.45, 0.45, 0.1])]
    heads, is_transposed = shared * group, draw.random() < 0.5
    with_keys = heads if draw.random() < 0.25 else shared
    q, k, _ = operands(draw, batch, heads, with_keys, queries, keys, depth, width, dtype)
    gradient = draw.standard_normal((batch, heads, queries, width)).astype(dtype)
    data = _data(draw, batch, heads, queries, keys, dtype)

    def variant(q, k, gradient, *extra):
        given = dict(zip(data, extra, strict=True))
        weights = np.exp(mask(change(scores(q, k), given), given) - 4).astype(q.dtype)
        each = (gradient.mT @ weights).mT if is_transposed else weights.mT @ gradient
        return wide(each).reshape(len(q), shared, group, -1, width).sum(2)

    options = as_on(
        draw.choice(["sm_90", "sm_90", "sm_80"]).item(), int(draw.choice([1, 1, 2, 64]))
    )
    arguments = [*(_strided(draw, x) for x in (q, k, gradient)), *data.values()]
    return variant, arguments, options
