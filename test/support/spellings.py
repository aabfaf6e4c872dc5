# ruff: noqa: E501
"""NumPy programs, one for each spelling that can be traced, and arguments for them.

A program names its arguments, and `arguments` makes each from its name.
"""

import warnings

import numpy as np
from support.numerics import assert_close, randn

from fuser import ops
from fuser.tracing import leaves

TABLE = np.linspace(-1, 1, 6, dtype=np.float32) ** 3


def _integers(low, high, shape, dtype):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def arguments(m=4, n=6):
    with_nan = randn(m, n, seed=3)
    with_nan[0], with_nan[1, 2], with_nan[2, :2] = np.nan, np.nan, (np.inf, -np.inf)
    return {
        "x": randn(m, n),
        "y": randn(m, n, seed=1),
        "xt": randn(n, m).T,
        "z": with_nan,
        "v": randn(n),
        "u": randn(m),
        "w": randn(n, 3),
        "t": randn(2, m, n),
        "q": randn(m, m),
        "s": randn(),
        "h": randn(m, n, dtype=np.float16),
        "d": randn(m, n, dtype=np.float64),
        "e": randn(m, 0, n),
        "i": _integers(-9, 10, (m, n), np.int32),
        "k": _integers(0, 256, (m, n), np.uint8),
        "l": _integers(-(2**62), 2**62, (m, n), np.int64),
        "b": randn(m, n, seed=2) > 0,
        "rows": np.array([3, -1, 0, 3, 1]),
        "columns": _integers(-n, n, (m, 2), np.int32),
        "f": 0.3,
    }


def program(source):
    """The function for `source`, whose last statement is its result, and its parameters' names."""
    *statements, result = source.split("; ")
    used = compile(source, "<spelling>", "exec").co_names
    names = [name for name in arguments() if name in used]
    text = "\n ".join([f"def program({', '.join(names)}):", *statements, f"return {result}"])
    scope = {"np": np, "ops": ops, "TABLE": TABLE}
    exec(compile(text, "<spelling>", "exec"), scope)
    return scope["program"], names


def pick(names, *sizes):
    made = arguments(*sizes)
    return [made[name] for name in names]


def assert_acts_as_numpy(compiled, fn, names, *sizes):
    ours, theirs = pick(names, *sizes), pick(names, *sizes)
    with warnings.catch_warnings(action="ignore"):
        expected = leaves([fn(*theirs), theirs])
    for position, pair in enumerate(zip(leaves([compiled(*ours), ours]), expected, strict=True)):
        actual, wanted = map(np.asarray, pair)
        assert actual.dtype == wanted.dtype, f"result {position}"
        if pair[1] is not None:
            assert_close(actual, wanted, reduction=24)


def _lines(text):
    return text.strip().splitlines()


ELEMENTWISE = _lines("""
x + y, x - v, u[:, None] * x, x / s, -x, +x, abs(x)
x // y, x % y, divmod(x, 2)[1], 7 // i, i % -3, i / 2
x**2, x**3, x**-2, abs(x) ** 0.5, abs(x) ** -0.5, abs(x) ** 1.7, 2**x, x**0, i**2, k**k
x < y, x <= 0, i > x, i >= k, i == 3, b != b, k < 300, k == -1, l > l.astype(np.uint64)
i & k, i | 3, i ^ i, ~i, ~b, b & b, i << 2, l >> k, 1 << (k & 7)
np.logical_and(x, i), np.logical_or(b, k), np.logical_xor(i, k), np.logical_not(x)
h + x, h * 2.5, h + i, h + k, x + l, x + d, k + 1, i + k, b + 1, b + 1.5, b + b, i * 0.5
x * np.float64(2), h * np.float32(2), k + np.int8(1), h * s, i + np.array(1), x + True
h * f, x * f, i * f, x * (1 - f**2), h * np.sqrt(f), np.clip(h, -f, f), x > f, k < f
np.exp(k), np.sqrt(abs(i)), np.tanh(b), np.floor(i), np.isnan(i), np.isfinite(k), np.square(k)
np.maximum(z, x), np.minimum(x, z), np.fmax(z, x), np.fmin(i, k), np.sign(z), np.signbit(x)
np.logaddexp(x, z), np.logaddexp2(x, x), np.heaviside(i, 0.5), np.lcm(i, k), np.gcd(i, 6)
np.deg2rad(x), np.degrees(h), np.float_power(i, 2), np.reciprocal(x), np.fix(x), np.real(x)
np.where(b, x, 0), np.where(x, i, 2.5), np.where(b, 1, 0), np.where(b, h, f), np.where(b, k, i)
np.clip(x, -1, 1), np.clip(i, None, 2), x.clip(min=0), np.clip(k, -5, 300), np.clip(i, y, 2)
np.round(x), x.round(2), np.around(i * 7, -1), np.round(i), np.rint(h)
np.nan_to_num(z), np.nan_to_num(z, nan=1, posinf=2, neginf=3), np.isposinf(z), np.isneginf(z)
np.isclose(x, x + 1e-7 * y), np.isclose(z, z, equal_nan=True), np.select([b, x > 0], [x, i], 5)
x.astype(np.int8), i.astype(np.uint16), x.astype(bool), l.astype(np.float32), d.astype(h.dtype)
np.add(i, k, dtype=np.float32), np.multiply.outer(u, v), x.astype(np.result_type(x, i, 1))
ops.erf(x), ops.erfc(h), ops.sigmoid(i), ops.rsqrt(abs(x)), ops.lgamma(d), ops.erfinv(np.tanh(x) / 2)
x * TABLE, x + [1, 2, 3, 4, 5, 6], x + np.arange(6), x * np.ones((4, 1)), q * np.eye(4)
x / x.shape[-1], h * x.shape[0] ** -0.5, x / np.sqrt(x.shape[1]), i + x.size, x * len(x)
np.sinc(x), np.modf(x)[0], np.modf(x)[1], np.ldexp(x, i), np.allclose(x, y), np.array_equal(i, i)
np.interp(x, [-1, 0, 0.5], [3, 1, 2]), np.interp(i, [0, 4], v[:2], -1, 9), np.searchsorted(abs(v).cumsum(), z)
x * isinstance(x, np.ndarray), x * isinstance(f, float), x * np.isrealobj(x), x + np.finfo(x.dtype).eps
np.isin(i, [1, -2, 5]), np.digitize(x, [-1, 0, 0.5]), np.polyval([1, -2, 0.5], d), np.choose(k % 2, [x, y])
""")

REDUCTIONS = _lines("""
x.sum(), x.sum(0), x.sum(-1, keepdims=True), t.sum((0, 2)), x.sum(()), s.sum(), np.sum(t, axis=1)
i.sum(1), k.sum(0), b.sum(), k.sum(dtype=np.uint8), h.sum(1), h.sum(dtype=np.float32), l.sum()
x.prod(1), i.prod(0), z.max(1), z.min(0), np.amax(k), b.max(0), t.min((1, 2), keepdims=True)
x.mean(), h.mean(0), i.mean(1), b.mean(), x.var(1), x.std(0, ddof=1), i.var(), t.var((0, 2))
b.any(), b.all(0), i.any(1, keepdims=True), np.all(x), np.count_nonzero(i, 1), np.ptp(x, 0)
x.argmax(), z.argmax(1), z.argmin(0), i.argmax(0, keepdims=True), b.argmin(1), h.argmax(-1)
x.sum(1, where=b), x.max(1, where=b, initial=-9), x.sum(initial=2), x.mean(0, where=b | (x < 9))
e.sum(1), e.prod(1), e.sum(2), e.any(1), e.all(), e.max(0), e.max(1, initial=1), e.cumsum(1)
np.add.reduce(x), np.maximum.reduce(t, 1), np.logical_or.reduce(b, 1), np.add.reduce(x, None)
x.cumsum(1), i.cumsum(0), b.cumsum(), x.cumprod(0), np.maximum.accumulate(z, 1), h.cumsum(1)
np.cumulative_sum(x, axis=1), np.cumulative_prod(v, include_initial=True), np.nancumsum(z, 0)
np.nansum(z, 0), np.nanmean(z, 0), np.nanmax(z, 1), np.nanmin(z, 0), np.nanprod(z, 0)
np.nanvar(z[:, 2:], 0), np.nanstd(z[:, 2:]), x.var(0, where=b | (x < 0)), np.nanargmax(z, 0)
np.average(x, 1, abs(v)), np.average(x), np.linalg.norm(x), np.linalg.norm(x, 1, 1, True)
np.linalg.norm(v, np.inf), np.linalg.norm(i, axis=0), np.linalg.vector_norm(t, ord=3)
np.mean(x, 1, None, None, True), np.cumsum(x, 1, None, y), v.clip(0, 1, v), np.diff(i, prepend=0, append=i)
np.logaddexp.reduce(x, 1), np.fmax.reduce(z, 0), np.fmin.reduce(z, 1), np.logical_xor.reduce(b)
""")

VIEWS = _lines("""
x.reshape(-1), x.reshape(2, -1), t.reshape(-1, t.shape[-1]), xt.ravel(), x.flatten(), s.reshape(1)
x.reshape(x.shape[::-1], order="F"), np.reshape(x, (x.shape[0], 2, -1)), e.reshape(-1, 3)
x.T, t.mT, t.transpose(1, 2, 0), np.swapaxes(t, 0, -1), np.moveaxis(t, 0, -1), np.permute_dims(x)
x[None, :, None].squeeze(), np.expand_dims(x, (0, 2)), x[:1].squeeze(0), np.atleast_2d(v)
np.broadcast_to(v, t.shape), np.broadcast_arrays(u[:, None], v)[0], np.atleast_3d(x), np.atleast_3d(v)
x[1], x[-1, 2], x[1:, :-1], x[::2, 1::3], x[::-1], x[3:0:-2, -2::-3], x[9:], x[-9:9], t[..., 0]
np.flip(t), np.flip(x, 1), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(t, 3, (1, 2))
*np.split(x, 2, -1), *np.split(x, [1, 3]), *np.array_split(v, 4), *np.hsplit(x, 2), *np.unstack(t)
np.concatenate([x, y]), np.concatenate([x, i, h], 1), np.concatenate([x, v], None), np.append(v, 1)
np.stack([x, y], -1), np.vstack([x, v]), np.hstack([u, v]), np.column_stack([u, x]), np.dstack([x, y])
np.stack([s, x.sum()]), np.concatenate([e, e[:, :0], e.sum(1, keepdims=True)], 1), x + [s] * 6
np.pad(x, 1), np.pad(i, ((0, 2), (3, 0)), constant_values=7), np.pad(v, 2, constant_values=(1, 2))
np.pad(x, 2, "edge"), np.pad(v, 8, "wrap"), np.pad(x, (1, 7), "reflect"), np.pad(u, 5, "symmetric")
np.roll(x, 1), np.roll(x, -2, 1), np.roll(t, (9, 1), (1, 2)), np.diff(x), np.diff(b, 2, 0)
np.repeat(x, 2, 1), x.repeat(3), np.repeat(u, [1, 0, 2, 1]), np.tile(v, (2, 2)), np.tile(x, 2)
np.triu(x), np.tril(t, 1), np.triu(v, -1), np.tril(b), x.diagonal(1), np.trace(q), np.diag(v), np.diag(x, -1)
np.lib.stride_tricks.sliding_window_view(x, 3, 1), np.meshgrid(u, v)[0], np.meshgrid(u, v, indexing="ij")[1]
np.zeros_like(x), np.ones_like(x, int, "C"), np.full_like(i, 2.5), np.full_like(x, f), np.copy(xt)
ops.arange(x.shape[1]) + x, ops.arange(9, 1, -3), ops.full(x.shape, s), ops.zeros((2, 0))
np.arange(x.shape[1]) < u[:, None], np.zeros(3, like=x), np.arange(1, 9, 2, like=x), np.ones(x.shape) + x
""")

INDEXING = _lines("""
x[rows], x[:, rows], x[rows, rows], t[:, rows, rows], t[rows % 2, :, rows], x[rows[:, None], rows]
x[[0, -1]], x[1, [2, 2]], t[0, :, rows], x[TABLE[:4] < 0], x[None, rows, None], x[rows[0]], x[[]]
np.take(x, rows), np.take(x, columns, 1), x.take(i, 0, mode="wrap"), np.take(v, i, mode="clip")
np.take_along_axis(x, columns, 1), np.take_along_axis(x, x.argmax(0)[None], 0), np.take(x, 2, 1)
ops.take(TABLE, columns), ops.take_along_axis(TABLE[None], columns), x[ops.arange(x.shape[0]), columns[:, 0]]
""")

CONTRACTIONS = _lines("""
x @ w, x @ v, u @ x, v @ v, t @ w, x.T @ y, h @ h.T, i @ i.T, b @ b.T, h @ w, e @ w
np.dot(x, w), x.dot(v), np.dot(t, w), np.dot(x, 2), np.inner(x, y), np.outer(u, v), np.vdot(x, y)
np.tensordot(t, x), np.tensordot(x, t, (0, 1)), np.vecdot(x, v), np.vecdot(x, y, axis=0), np.kron(u, v)
np.einsum("ij,jk", x, w), np.einsum("bij,ij->bi", t, x), np.einsum("...j,j->...", t, v)
np.convolve(v, u), np.convolve(u, v, "same"), np.convolve(v, [1, 2, 4], "valid"), np.cross(x[:, :3], v[:3])
np.einsum("ii", q), np.einsum("ii->i", q), np.einsum("ij->j", h), np.einsum("i,ij,jk->k", u, x, w)
""")

UPDATES = _lines("""
x += y; x *= 2; x
old = x + 0; x -= v; old, x + 1
s += 1; x * s
x[1] = v; x[:, -1] = 0; x[2, 3] = f; None
x[::2, ::-3] += 1; x.sum(0)
x[1:] = x[:-1]; None
x[...] = x[::-1]; None
q += q.T; None
row = x[1]; x *= 2; row += 1; row, x[1]
first = x[0, 0]; x[0] = 5; first
x.T[1:3] = u; x.reshape(-1)[::5] = 7; None
flat = xt.reshape(-1); flat[:] = 0; flat
flat = xt.T.reshape(-1); flat[3:9] = 0; flat
made = xt.astype(float, order="C"); made.ravel()[1] = 0; x.reshape(-1, copy=True)[0] = 1; made
copy = x.copy(); copy[0] = 1; copy
total = x.sum(); kept = total; total += 1; kept, total
made = x * 2; view = made[:, 1]; made += 1; view
np.add(x, y, out=x); np.sum(t, 0, out=y); np.exp(v, out=v, where=v < 0); None
np.copyto(x, y, where=b); np.clip(y, 0, 1, out=y); v.fill(3); h += x; None
x[x > 0] = 0; y[b] = 2; t[:, b] = f; None
x[u > 0] = v; y[:, v > 0] = u[:, None]; None
np.putmask(y, b, x); np.fill_diagonal(q, 0); None
x[rows] = ops.arange(5)[:, None]; None
x[rows, rows] += 1; x
x[:, [0, 2]] = y[:, :2]; i[TABLE[:4] < 0] = 1; None
np.put_along_axis(x, columns, y[:, :2], 1); None
np.add.at(i, rows, 2); np.maximum.at(l, (rows, rows), 5); None
np.add.at(x, rows, v); np.add.at(v, columns, y[:, :2]); np.minimum.at(y, (rows, rows), s); None
out = np.zeros_like(x); out[:, 1::2] = x[:, ::2]; out[:, ::2] = -x[:, 1::2]; out
out = ops.zeros(x.shape); out[rows[1:3]] = v; out += 1; out
""")

SPELLINGS = [*ELEMENTWISE, *REDUCTIONS, *VIEWS, *INDEXING, *CONTRACTIONS, *UPDATES]
