"""Complex numbers give NumPy's and PyTorch's results."""

import itertools

import numpy as np
import pytest
import torch
from support.pytorch import DEVICE, compiled, rand

import fuser
from fuser.torch_backend import report


def complexes(*shape, dtype=np.complex64):
    parts = np.random.default_rng(len(shape)).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def arithmetic(z, x):
    return z * z.conj() + 2j, x / z - z / 3, z**3, z**-2, z**x, abs(z), np.angle(z), z == z[0]


def from_reals(z, x):
    turn = np.exp(1j * x)
    return turn.imag, x.astype(np.complex128), np.where(x > 0, z, 0), np.zeros_like(z) + x


def moved_and_reduced(z, x):
    joined = np.concatenate([z, x]).reshape(4, 6).T
    return joined[1:3], z.sum(0), z.mean(), z.var(1), np.cumsum(z, 1), z[(x[0, :2] > 0) * 1]


def products(z, x):
    return z @ z.T, x @ z.T, np.outer(z[0], z[1]), np.vdot(z, z), np.einsum("ij,kj->ik", z, z)


def updated(z, x):
    out = np.zeros((3, 4), np.complex64)
    out[0] = z[1] * 1j
    out += x
    z[2] *= z[0]
    z[abs(z) > 1] = z[abs(z) > 1] ** 2
    return (out,)


def converted(z, x):
    """A real array that becomes complex is a new array, even if no copy is asked for."""
    first, second = np.asarray(x, np.complex64), x.astype(np.complex64, copy=False)
    first += 1
    second *= 2
    return first, second, x + 0, np.ones_like(z, np.int32)


@pytest.mark.parametrize(
    "fn", [arithmetic, from_reals, moved_and_reduced, products, updated, converted]
)
def test_numpy(fn):
    z, x = complexes(3, 4), complexes(4, 3).real.T.copy()
    ours, theirs = z.copy(), z.copy()
    for got, wanted in zip((*fuser.jit(fn)(ours, x), ours), (*fn(theirs, x), theirs), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=3e-5, atol=1e-6)


def test_functions_at_ordinary_huge_and_infinite_operands():
    def functions(z):
        names = "exp log sqrt arcsin arccos arctan arcsinh arccosh arctanh"
        return [getattr(np, name)(z) for name in names.split()]

    special = [complex(*x) for x in itertools.product([np.inf, -np.inf, np.nan], repeat=2)]
    z = np.array([*complexes(9, dtype=np.complex128), -1e200 + 3e199j, *special])
    with np.errstate(all="ignore"):
        for got, wanted in zip(fuser.jit(functions)(z), functions(z), strict=True):
            known = ~np.isnan(wanted)
            assert np.isnan(got[~known]).all()
            parts = [x[known].view(np.float64) for x in (got, wanted)]
            np.testing.assert_allclose(*parts, rtol=1e-12, atol=1e-15)


def test_a_tensor_under_jit():
    z = torch.from_numpy(complexes(3, 4)).to(DEVICE)
    turn = fuser.jit(lambda z: z * 1j)
    for given in (z, z.T.conj(), z):
        torch.testing.assert_close(turn(given), given * 1j)


def test_updates_reach_a_complex_tensor_or_are_refused():
    @fuser.jit
    def shift(a, b):
        a += 1j
        return b * 2

    z = torch.from_numpy(complexes(4)).to(DEVICE)
    wanted = z + 1j
    torch.testing.assert_close((shift(z, z), z), (wanted * 2, wanted))
    with pytest.raises(fuser.TraceError, match="read-only"):
        shift(z.conj(), wanted)


def test_a_jitted_function_takes_complex_tensors_inside_torch_compile():
    @fuser.jit
    def turn(z):
        z *= 1j
        return z + 1

    z = torch.from_numpy(complexes(4)).to(DEVICE)
    wanted = z * 1j
    got = torch.compile(lambda z: turn(z) * 2, backend="aot_eager", fullgraph=True)(z)
    torch.testing.assert_close((got, z), ((wanted + 1) * 2, wanted))


def test_complex_jax_arrays_keep_their_64_bits_and_their_infinities():
    jax = pytest.importorskip("jax")
    host = np.array([1 / 3 + 2j, complex(1, np.inf)])
    widened = fuser.jit(lambda z: z.astype(complex))(jax.numpy.asarray(host.astype(np.complex64)))
    np.testing.assert_array_equal(widened, host.astype(np.complex64).astype(complex), strict=True)
    with jax.enable_x64(True):
        wide = jax.numpy.asarray(host)
    np.testing.assert_array_equal(fuser.jit(lambda z: z.conj())(wide), host.conj(), strict=True)


def test_what_takes_no_complex_numbers_says_so():
    with pytest.raises(fuser.TraceError, match="sort: it takes no complex numbers"):
        fuser.jit(lambda z: np.sort(z))(complexes(4))


def test_rotary_embeddings_fuse_with_their_gradient():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns.view(1, 5, 1, 4)).flatten(3).type_as(x)

    turns = torch.polar(torch.ones(5, 4, device=DEVICE), rand(5, 4))
    x = rand(2, 5, 3, 8, dtype=torch.bfloat16, grad=True)
    with report() as seen:
        y = compiled(rotate)(x, turns)
        (gradient,) = torch.autograd.grad(y, x, y.detach())
    wanted = rotate(x, turns)
    torch.testing.assert_close(y, wanted)
    torch.testing.assert_close(gradient, torch.autograd.grad(wanted, x, y.detach())[0])
    assert [graph.launches for graph in seen.graphs] == [1, 1]
    assert "aten.mul" not in seen.left


def test_complex_results_and_ops_that_stay_with_pytorch():
    def f(z, x):
        w = (z * z.conj() - z / 2).T
        return w, torch.fft.fft(w * x.T), (w + w).abs(), torch.polar(x, x).angle()

    z, x = torch.from_numpy(complexes(3, 4)).to(DEVICE), rand(3, 4)
    torch.testing.assert_close(compiled(f)(z, x), f(z, x), check_stride=True)
