"""Runs a function through fuser, on the GPU if there is one and else in the simulator."""

import functools

import numpy as np
from support.numerics import assert_close, is_float, widen

import fuser
from fuser.backend_cuda import build_all, print_kernel
from fuser.backend_cuda.printer import kernels_of
from fuser.dialects.target import target_of


@functools.cache
def has_gpu():
    from cuda.bindings import driver

    try:
        return driver.cuInit(0)[0] == driver.CUresult.CUDA_SUCCESS
    except Exception:
        return False


def default_device():
    return "cuda" if has_gpu() else "sim"


def _listed(results):
    if isinstance(results, tuple | list):
        return list(results)
    return [] if results is None else [results]


def check(fn, *args, reference=None, reduction=1, through=None, scale=0.0, **options):
    """Jits `fn` with `options`, runs it on NumPy `args`, and builds its kernels with NVRTC.

    Results and arguments must then be what NumPy leaves when it runs `reference`, or else `fn`, in
    float64. Returns what `.lower` gives, for checks on the IR, the CUDA and the kernels.
    """
    __tracebackhide__ = True
    wide = [widen(arg) for arg in args]
    with np.errstate(all="ignore"):
        expected = _listed((reference or fn)(*wide))
    if through is None:
        through = min(
            (a.dtype for a in args if is_float(a)), key=lambda d: d.itemsize, default=None
        )
    fused = fuser.jit(fn, **{"device": default_device(), **options})
    results = _listed(fused(*args))
    assert len(results) == len(expected)
    arguments = [pair for pair in zip(args, wide, strict=True) if isinstance(pair[0], np.ndarray)]
    for actual, exact in [*zip(results, expected, strict=True), *arguments]:
        assert_close(actual, exact, reduction=reduction, through=through, scale=scale)
    lowered = fused.lower(*args)
    build(lowered)
    return lowered


def build(lowered):
    """Builds each kernel with NVRTC, which needs no GPU. Gives a `Binary` for each."""
    module = fuser.parse(lowered.ir("kernel"))
    return build_all([print_kernel(k).unit for k in kernels_of(module)], target_of(module).arch)
