"""Runs PyTorch code through the backend: on the GPU if there is one, else in the simulator."""

import copy

import torch
from support.running import has_gpu
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser.torch_backend import backend, report

DEVICE = "cuda" if has_gpu() else "cpu"
LIBRARY_OPS = ("attention", "convolution", "pool", "embedding_dense_backward", "mm", "randint")
"""Parts of the names of the ops that a model may leave to PyTorch."""


def compiled(fn, dynamic=None, fullgraph=True, **options):
    """`torch.compile`, with nothing remembered from other tests."""
    torch.compiler.reset()
    options = {"device": "cuda" if has_gpu() else "sim", **options}
    return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def rand(*shape, dtype=torch.float32, seed=0, grad=False):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_(grad)


def duplicate(tree):
    """A copy in which each tensor keeps its strides and its alignment."""
    return tree_map_only(torch.Tensor, copy.deepcopy, tree)


def same_as_eager(fn, *args, left=(), tolerance=None, **options):
    """Results, strides, arguments and gradients must be eager's, with only `left` not fused."""
    __tracebackhide__ = True
    with report() as seen:
        actual = _outcome(compiled(fn, **options), duplicate(args))
    expected = _outcome(fn, duplicate(args))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    for got, wanted in zip(actual, expected, strict=True):
        if torch.is_tensor(got) and got.numel():
            assert _layout(got) == _layout(wanted)
    assert seen.left.keys() == {f"aten.{op}" for op in left}, seen.left
    return seen


def _layout(x):
    return [step for step, extent in zip(x.stride(), x.shape, strict=True) if extent > 1]


def _outcome(fn, args):
    results = [x for x in tree_leaves(fn(*args)) if x is not None]
    inputs = [x for x in tree_leaves(args) if torch.is_tensor(x)]
    if losses := [x for x in results if getattr(x, "requires_grad", False)]:
        torch.autograd.backward(losses, [rand(*x.shape, dtype=x.dtype, seed=9) for x in losses])
    return [*results, *inputs, *(x.grad for x in inputs if x.grad is not None)]


def assert_only_library_ops_left(seen):
    __tracebackhide__ = True
    assert seen.fused
    others = {op: why for op, why in seen.left.items() if not any(x in op for x in LIBRARY_OPS)}
    assert not others, others


def distance(actual, expected):
    """The relative distance of two lists of tensors, as wholes."""
    a, b = (torch.cat([x.detach().double().flatten() for x in xs]) for xs in (actual, expected))
    return float((a - b).norm() / b.norm())
