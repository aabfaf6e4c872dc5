"""Tensors, modes and arguments that the backend must either understand wholly or leave alone."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import has_gpu
from support.pytorch import DEVICE, compiled, rand, same_as_eager
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

import fuser
from fuser.torch_backend import report


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_a_gradient_that_has_no_memory_is_zero():
    f, x = compiled(lambda x: x.sin() * 2), rand(4, 8, grad=True)
    for loss, wanted in ((torch.sum, 2 * x.cos()), (lambda y: y.sgn().sum(), 0 * x)) * 2:
        torch.testing.assert_close(torch.autograd.grad(loss(f(x)), x)[0], wanted)


def test_lazily_negated_tensors():
    f, x = compiled(lambda x: x * 2), rand(4, 8, grad=True)
    for given in (x, x._neg_view(), x):
        torch.testing.assert_close(f(given), given * 2)
    ones = torch.ones_like(x)
    torch.testing.assert_close(torch.autograd.grad(f(x), x, ones._neg_view())[0], -2 * ones)


def test_an_input_that_has_no_memory():
    f, x = compiled(lambda x, y: x + y * 2), rand(4, 8)
    f(x, x)
    torch.testing.assert_close(f(x, torch._efficientzerotensor(4, 8, device=DEVICE)), x)


def test_a_tangent_is_carried_also_after_a_warm_call():
    def resized(x):
        return torch.nn.functional.interpolate(x, scale_factor=2)

    f, x, tangent = compiled(lambda x: resized(x.sin())), rand(1, 1, 8), rand(1, 1, 8, seed=1)
    f(x)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(got, resized(x.cos() * tangent))


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([rand(2, 4), rand(3, 4)], layout=torch.jagged)
    torch.testing.assert_close(compiled(lambda x: x.sin() + 1)(x).values(), x.values().sin() + 1)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_last_value_wins_when_determinism_is_asked_for(deterministic):
    values = torch.arange(600.0, device=DEVICE)
    got = compiled(lambda x, i, v: x.index_put((i,), v))(rand(3), values.long() % 3, values)
    assert got.tolist() == [597, 598, 599]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.clamp(-1000, 1000),
        lambda x: x.clamp_max(1000),
        lambda x: F.hardtanh(x, -1000, 1000),
        lambda x: x.masked_fill(x > 0, 1000),
        lambda x: F.pad(x, (1, 1), value=1000),
        lambda x: x // 1000,
        lambda x: x < 1000,
    ],
)
def test_a_number_beyond_an_integer_type(f):
    def outcome(run):
        try:
            return run(tensor([5], torch.int8)).tolist()
        except RuntimeError:
            return "an error"

    assert outcome(compiled(f)) == outcome(f)


def test_the_gradient_of_a_scatter_into_an_expanded_tensor():
    x, y = rand(2, 3, grad=True), rand(2, 3, seed=1)
    compiled(lambda x, y: torch.slice_scatter(x, y[:, :1], 1, 1, 2).sum(1).sum())(x, y).backward()
    assert x.grad.tolist() == [[1, 0, 1]] * 2


def test_copysign_has_the_strides_of_eager_mode():
    same_as_eager(lambda a, b: torch.copysign(a.t(), b), rand(3, 4), rand(4, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_remainder_rounds_its_scalar(dtype):
    def f(x, step):
        return x % 0.1, x.fmod(0.1), x % step

    same_as_eager(f, rand(16, dtype=dtype) * 8, tensor(0.1))


def test_the_weight_norm_of_a_vector():
    v, g = rand(5, grad=True), rand(5, seed=1, grad=True)
    same_as_eager(lambda v, g: torch._weight_norm(v, g, 0), v, g, tolerance=1e-4)


def test_index_fill_takes_negative_indices():
    def f(x, y, index):
        y.index_fill_(0, index, 3.0)
        return x.index_fill(1, index, 2.0)

    same_as_eager(f, rand(2, 4, grad=True), rand(5), tensor([-1, 1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_quotient_is_rounded_before_it_is_truncated(dtype):
    steps = rand(64, dtype=dtype).abs() + 0.5
    same_as_eager(lambda x, y: x.div(y, rounding_mode="trunc"), steps * 3, steps)


def test_bernoulli_has_the_strides_of_eager_mode():
    same_as_eager(lambda x: torch.bernoulli(x.t(), 1.0).view(-1), rand(3, 4), left=["randint"])


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.rand(grad.shape, device=grad.device) + torch.randint(99999, ())


def test_each_backward_pass_draws_new_numbers():
    x = rand(16, grad=True)
    loss = compiled(lambda x: Noisy.apply(x).sum())(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert not torch.equal(first.floor(), second.floor())
    assert not torch.allclose(first.frac(), second.frac(), atol=0.1)


def test_float8_overflows_as_this_version_of_pytorch_has_it():
    x = tensor([465, -1000, float("inf"), float("nan"), 3])
    same_as_eager(lambda x: x.to(torch.float8_e4m3fn).float(), x)


@pytest.mark.skipif(has_gpu(), reason="only a buffer on the host can be so placed")
def test_elements_that_are_not_aligned():
    memory = bytearray(b"..") + np.arange(8, dtype=np.float32).tobytes()
    x = torch.frombuffer(memory, dtype=torch.float32, offset=2)
    assert compiled(lambda x: x + 1)(x).tolist() == list(range(1, 9))
    compiled(lambda x: x.mul_(2))(x)
    assert fuser.jit(lambda x: x + 1, device="sim")(x).tolist() == list(range(1, 17, 2))


@torch.library.custom_op("fuser_test::arrive", mutates_args=())
def arrive(value: int) -> None:
    MAILBOX.fill_(value)


arrive.register_fake(lambda value: None)
torch.fx.has_side_effect(torch.ops.fuser_test.arrive.default)
MAILBOX = torch.zeros(8, device=DEVICE)


def test_nothing_crosses_an_op_whose_effects_are_unknown():
    def f(x):
        before = x + 1
        torch.ops.fuser_test.arrive.default(5)
        return before * 2, x + 3

    assert [y[0].item() for y in compiled(f)(MAILBOX.zero_())] == [2, 8]


def attend(q, k, v, hidden, **options):
    count = q.shape[-2]
    mask = torch.full((count, count), hidden, dtype=q.dtype, device=q.device).triu(1)
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def test_a_causal_mask_with_a_negative_scale():
    q, k, v = (rand(1, 2, 8, 8, seed=seed) for seed in range(3))
    got = compiled(attend)(q, k, v, -float("inf"), scale=-0.2)
    torch.testing.assert_close(got, attend(q, k, v, -float("inf"), scale=-0.2))


def test_a_mild_mask_hides_nothing():
    q, k, v = (
        tensor(x).view(1, 1, 2, 1).repeat(1, 1, 1, 8) for x in ([1, 1.0], [0, 1e5], [1, 3.0])
    )
    assert compiled(attend)(q, k, v, -65504.0)[..., 0].flatten().tolist() == [3, 3]


def test_sums_that_only_look_like_a_row_of_one_hot():
    def f(a, b, x):
        return torch.where(a == b, x, 0.0).sum(0, keepdim=True)

    assert compiled(f)(tensor(2), tensor(2), tensor(7.0)).item() == 7
    short = compiled(lambda b, x: f(torch.arange(2.5, dtype=torch.int64, device=DEVICE), b, x))
    wanted = f(torch.arange(2.5, dtype=torch.int64, device=DEVICE), tensor([2]), tensor([7.0]))
    assert short(tensor([2]), tensor([7.0])).item() == wanted.item()


def test_a_product_times_zero_hides_its_nans():
    b = rand(8, 8)
    f = compiled(lambda b, x: torch.addmm(b, x, b, alpha=0), matmul="fuser")
    torch.testing.assert_close(f(b, b * float("nan")), b)


def test_flex_attention_that_is_left_to_pytorch_warns():
    q = rand(1, 1, 16, 16)
    with pytest.warns(fuser.FuserWarning, match="stores all the scores"), report() as seen:
        got = compiled(lambda q: flex_attention(q, q, q), matmul="torch")(q)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, q, q))
    assert "stores all the scores" in seen.left["flex_attention"]


OUT_OF_RANGE = {
    "embedding": (lambda x, i: F.embedding(i, x).sum(), [4, -1]),
    "an unused row": (lambda x, i: x[i][:1] * 2, [4, -5]),
    "a label": (lambda x, i: F.cross_entropy(x, i), [4, -1]),
    "gather": (lambda x, i: x.gather(1, i[:, None]), [4, -1]),
    "index_select": (lambda x, i: x.index_select(1, i), [4, -1]),
    "index_put": (lambda x, i: x.index_put((i,), x * 2), [4, -5]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x * 2), [4, -1]),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2.0), [4, -5]),
    "one per row": (lambda x, i: x.scatter(1, i[:, None], 1.0), [4, -1]),
    "one_hot": (lambda x, i: F.one_hot(input=i, num_classes=4) * x, [4, -1]),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises(name):
    """On a GPU that would cost the process its context, so this always runs in the simulator."""
    (f, bad), x = OUT_OF_RANGE[name], rand(4, 4).cpu()
    fused, good = compiled(f, device="sim"), torch.tensor([3, 0, 2, 1])
    torch.testing.assert_close(fused(x, good), f(x, good))
    for index in bad:
        with pytest.raises(IndexError, match="out of range"):
            fused(x, torch.tensor([3, 0, 2, index]))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "fuser"])
def test_a_jitted_function_inside_torch_compile(backend):
    class Layer:
        @fuser.jit
        def scale(self, x, by, *, dtype):
            x += 1
            return {"y": (x * by).astype(dtype), "sum": x.sum(1)}

    def model(x):
        x = x.sin()
        made = layer.scale(x, 2.5, dtype=np.float16)
        return made["y"] * 2, made["sum"], x

    layer, x = Layer(), rand(4, 8)
    torch.compiler.reset()
    if backend == "fuser":
        fast = compiled(model)
    else:
        fast = torch.compile(model, backend=backend, fullgraph=True)
    for given in (x, x * 2, x[:3]):
        torch.testing.assert_close(fast(given), model(given))


def test_jit_takes_a_torch_size_as_a_tuple():
    f = fuser.jit(lambda x, shape: x.reshape(shape) / shape.numel())
    for shape in (torch.Size([2, 6]), torch.Size([3, 4]), torch.Size([4, 3])):
        torch.testing.assert_close(f(rand(12), shape), rand(12).view(shape) / 12)


def test_jit_warns_once_that_it_cuts_a_gradient_off():
    f, x = fuser.jit(lambda x: x * 2), rand(8, grad=True)
    with warnings.catch_warnings(record=True, action="always") as seen:
        f(x.detach())
        with torch.no_grad():
            f(x)
        assert not seen
        f(x), f(x), f(x[:4])
    assert [(w.filename, "detach" in str(w.message)) for w in seen] == [(__file__, True)]


@pytest.mark.parametrize(
    "kind",
    [
        lambda x: torch._efficientzerotensor(x.shape, device=x.device),
        torch._neg_view,
        lambda x: x.to_sparse(),
    ],
)
def test_jit_lets_no_other_kind_of_tensor_into_a_ready_launch(kind):
    f, x = fuser.jit(lambda x: x * 2), rand(8)
    f(x), f(x)
    with pytest.raises(fuser.ArgumentError, match="not a plain strided tensor"):
        f(kind(x))


@pytest.mark.needs_gpu
def test_an_index_out_of_range_is_an_assertion_on_the_device():
    script = """if True:
        import torch
        from fuser.torch_backend import backend
        w = torch.ones(64, 128, device="cuda", requires_grad=True)
        f = torch.compile(lambda w, i: torch.nn.functional.embedding(i, w).sum(), backend=backend)
        f(w, torch.full((16,), 64, device="cuda")).item()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "device-side assert" in done.stderr and "index out of range" in done.stderr + done.stdout
