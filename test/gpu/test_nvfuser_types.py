"""Complex numbers, ordering, attention and validation in `fuser.nvfuser`, against PyTorch."""

import pytest
import torch
from support.pytorch import DEVICE, rand

from fuser.nvfuser import DataType, FusionDefinition


def run(build, *tensors):
    with FusionDefinition() as fd:
        results = build(fd.ops, *map(fd.from_pytorch, tensors))
        for result in results if isinstance(results, tuple) else [results]:
            fd.add_output(result)
    outputs = fd.validate(list(tensors), _enable_options=[])
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


UNARY = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "exp", "imag",
    "isfinite", "isreal", "log", "log2", "neg", "real", "reciprocal", "rsqrt", "sigmoid", "sin",
    "sinh", "sqrt", "square", "tan", "tanh",
)  # fmt: skip


def test_complex_functions():
    z = rand(5, 7, dtype=torch.complex128) * 2
    got = run(lambda ops, z: tuple(getattr(ops, name)(z) for name in UNARY), z)
    torch.testing.assert_close(got, tuple(getattr(torch, name)(z) for name in UNARY))


def test_complex_arithmetic_mixes_with_reals():
    z, w, x = rand(4, 6, dtype=torch.complex64), rand(6, 4, dtype=torch.complex64), rand(4, 6)

    def build(ops, z, w, x):
        y = ops.div(ops.mul(ops.add(z, x), 2 - 1j), ops.permute(w, [1, 0]))
        return ops.where(ops.gt(x, 0), y, x), *ops.var_mean(y, [1])

    y = (z + x) * (2 - 1j) / w.T
    want = torch.where(x > 0, y, x), *torch.var_mean(y, 1)
    torch.testing.assert_close(run(build, z, w, x), want)
    with pytest.raises(RuntimeError, match="does not take complex numbers"):
        run(lambda ops, z: ops.floor(z), z)


def test_a_complex_scalar_may_stand_beside_a_computed_size():
    with FusionDefinition() as fd:
        z, share = fd.define_scalar(dtype=DataType.ComplexDouble), fd.define_scalar()
        length = fd.ops.cast(share, DataType.Int)
        fd.add_output(fd.ops.full([length], fd.ops.neg(z), DataType.ComplexFloat))
    assert fd.execute([1 + 2j, 2.5])[0].tolist() == [-1 - 2j] * 2


def test_unsigned_integers_are_divided_upwards():
    x = torch.tensor([0, 7, 8, 2**64 - 1], dtype=torch.uint64).to(DEVICE)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.ceildiv(fd.from_pytorch(x), 2))
    assert fd.execute([x])[0].cpu().tolist() == [0, 4, 4, 2**63]


def test_topk_and_argsort():
    x = rand(9, 5)
    got = run(lambda ops, x: (*ops.topk(x, 3, 0, False), ops.argsort(x, 1, True)), x)
    torch.testing.assert_close(got, (*x.topk(3, 0, False), x.argsort(1, True)))


def test_attention_and_groups():
    q, k, v = (rand(1, 2, 9, 16, seed=seed) for seed in range(3))
    got = run(lambda ops, *x: ops.sdpfa_fwd(*x, is_causal=True)[0], q, k, v)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(got, want)
    x, w, ends = rand(9, 4), rand(2, 4, 3), torch.tensor([2, 9], device=DEVICE)
    got = run(lambda ops, *operands: ops.grouped_mm(*operands), x, w, ends)
    torch.testing.assert_close(got, torch.cat([x[:2] @ w[0], x[2:] @ w[1]]))


def test_validate_finds_one_wrong_element_among_millions():
    from fuser.nvfuser.validation import compare

    x = rand(3_000_000)
    compare([x], [x], [], [])
    with pytest.raises(RuntimeError, match="1 of"):
        compare([x], [x.index_fill(0, torch.tensor(2_999_998, device=DEVICE), 9)], [], [])
