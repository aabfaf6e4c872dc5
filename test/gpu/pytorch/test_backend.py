"""What `torch.compile` promises, one small function at a time."""

import gc
import re
import weakref
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, compiled, rand, same_as_eager
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.dialects.tensor.host import entry_point
from fuser.runtime import workers
from fuser.torch_backend import backend, overwriting, report, variants

on_gpu = pytest.mark.needs_gpu
BF16 = torch.bfloat16


def indices(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.fixture
def compilations(monkeypatch):
    """The modules that are compiled during the test."""
    modules, real = [], variants.compile_modules

    def counted(some, *args, **kwargs):
        modules.extend(some)
        return real(some, *args, **kwargs)

    monkeypatch.setattr(variants, "compile_modules", counted)
    return modules


def test_the_entry_point_names_the_backend():
    if not metadata.entry_points(group="torch_dynamo_backends", name="fuser"):
        pytest.skip("fuser is not installed")
    options = {"device": "cuda" if DEVICE == "cuda" else "sim"}
    with report() as seen:
        y = torch.compile(lambda x: x * 2 + 1, backend="fuser", options=options)(rand(5))
    torch.testing.assert_close(y, rand(5) * 2 + 1)
    assert seen.fused == {"aten.mul": 1, "aten.add": 1}


def test_cpu_tensors_stay_with_pytorch_by_default():
    x = rand(4, 3).cpu()
    with report() as seen:
        assert torch.equal(torch.compile(lambda x: x.softmax(0), backend=backend)(x), x.softmax(0))
    assert not seen.fused
    assert seen.left == {"softmax": "no tensor of its graph is on cuda"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"devices": "sim"}}, "fuser's options are device, .* not 'devices'"),
        ({"options": {"device": "tpu"}}, "not 'tpu'"),
        ({"options": {"matmul": "cublas"}}, "matmul is one of auto, fuser, torch"),
        ({"options": {"pipeline": "default"}}, "pipeline is a fuser.Pipeline"),
        ({"options": {"autotune": "no"}}, "autotune is True or False"),
        ({"mode": "quick"}, "fuser's modes are default, reduce-overhead"),
    ],
)
def test_a_wrong_option_is_named(arguments, message):
    with pytest.raises(fuser.ArgumentError, match=message):
        backend(torch.fx.symbolic_trace(torch.nn.ReLU()), [], **arguments)


@on_gpu
def test_max_autotune_gives_the_same_values():
    x = rand(512, 1000)
    tuned = torch.compile(lambda x: x.softmax(1), backend=backend, mode="max-autotune")
    torch.testing.assert_close(tuned(x), x.softmax(1))


def test_the_report_says_what_was_left_and_why():
    def f(x):
        return (x * 2).kthvalue(2, 1, True).values.sum(1)

    seen = same_as_eager(f, rand(3, 8), left=["kthvalue"])
    assert seen.fused == {"aten.mul": 1, "aten.sum": 1}
    assert "2 ops fused in 2 regions" in str(seen)
    assert f"aten.kthvalue 1: fuser has no rule for it (first at {__file__}:" in str(seen)


def test_complex_functions_stay_with_pytorch():
    seen = same_as_eager(lambda z: z.exp().abs() + 1, rand(6) * 1j, left=["exp", "abs"])
    assert seen.left["aten.exp"] == "elements of type torch.complex64"


def test_a_profile_leads_to_the_lines_of_the_model():
    def f(x):
        return x.sin() + 1

    with report() as seen, torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(f, annotate=True)(rand(5)), f(rand(5)))
    (region,), line = seen.regions, f.__code__.co_firstlineno + 1
    assert region.lines == (f"{__file__}:{line}",)
    assert f"{region.name} {region.lines[0]}" in {event.name for event in profile.events()}
    assert f'#line {line} "' in region.cuda
    assert seen.region_of(re.search(r"fused_\w+", region.cuda)[0]) is region


def test_regions_with_the_same_ops_have_names_of_their_own():
    with report() as seen:
        compiled(lambda x: x - x.sin())(rand(5))
        compiled(lambda x: x.sin() - x)(rand(5))
    assert len({region.name for region in seen.regions}) == 2


def test_a_kernel_whose_name_is_shortened_leads_to_its_region():
    def f(x, i):
        table = torch.ops.aten.embedding_dense_backward(x, i, 4, -1, False)
        return F.pad(table.slice_scatter(x[:1], 0, 0, 1), (1, 1)).logcumsumexp(0)

    seen = same_as_eager(f, rand(2, 3), indices(0, 1))
    (region,) = seen.regions
    for kernel in re.findall(r"fused_\w+", region.cuda):
        assert region.name not in kernel and seen.region_of(kernel) is region


@pytest.mark.parametrize("retain", [False, True])
def test_a_gradient_overwrites_only_what_nobody_needs(monkeypatch, retain):
    def loss(x, w, labels):
        return F.cross_entropy(x @ w, labels)

    monkeypatch.setattr(overwriting, "LARGE", 1)
    args = rand(6, 8, grad=True), rand(8, 32, grad=True), indices(1, 0, 31, 7, 7, 2)
    result, wanted = compiled(loss)(*args), torch.autograd.grad(loss(*args), args[:2])
    for keep in [True] * retain + [False]:
        torch.testing.assert_close(torch.autograd.grad(result, args[:2], retain_graph=keep), wanted)


def test_the_mask_of_a_relu_is_computed_again():
    def f(x, scale, w):
        return (x * scale + 1).relu() @ w

    args = rand(6, 8, grad=True), rand(8, grad=True), rand(8, 5, grad=True)
    same_as_eager(f, *args, left=["mm"], matmul="torch")


def test_equal_layers_compile_once(compilations):
    def f(x, weights):
        for w in weights:
            x = F.silu(x @ w) + 1
        return x

    seen = same_as_eager(f, rand(4, 8), [rand(8, 8, seed=i) for i in range(5)], left=["mm"])
    assert (seen.graphs[0].regions, seen.graphs[0].distinct, len(compilations)) == (5, 1, 1)


def test_a_wide_value_is_computed_again_rather_than_stored(compilations):
    def f(x, w):
        wide = x.float()
        return ((wide * 2).to(BF16) @ w + wide).to(BF16)

    same_as_eager(f, rand(4, 8, dtype=BF16), rand(8, 8, dtype=BF16), left=["mm"])
    returned = [op for module in compilations for op in module.walk() if op.name == "tensor.return"]
    assert [op.array(i).dtype.name for op in returned for i in range(len(op.values))] == [
        "bf16"
    ] * 2


def test_results_have_the_strides_and_the_aliases_of_eager():
    def f(x):
        y = x.permute(2, 0, 1) + 1
        return y, y[1:].transpose(0, 1), x[0], x, None, y.clone()

    same_as_eager(f, rand(2, 3, 4))
    x = rand(2, 3, 4)
    y, part, row, same, nothing, copy = compiled(f)(x)
    assert part.data_ptr() == y[1].data_ptr() != copy[1].data_ptr()
    assert row.data_ptr() == same.data_ptr() == x.data_ptr() and nothing is None


def test_each_call_is_checked_for_alignment():
    f, memory = compiled(lambda x, y: x * y), rand(70)
    for start in (0, 1, 2, 4, 0):
        x, y = memory[start : start + 64], memory[:64]
        assert torch.equal(f(x, y), x * y)


def test_an_op_whose_strides_are_not_the_traced_ones_is_read_right():
    @torch.library.custom_op("fuser_test::column_major", mutates_args=())
    def column_major(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    column_major.register_fake(torch.empty_like)
    assert torch.equal(compiled(lambda x: column_major(x) + 1)(rand(3, 5)), rand(3, 5) + 1)


def test_saved_tensors_may_come_back_with_other_strides():
    x = rand(3, 5, grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), lambda t: t.t()):
        y = compiled(torch.sin)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_changing_sizes_become_symbols(compilations):
    def f(x):
        return F.pad(x[:, 1:], (0, 2)).softmax(1) * x.shape[1], x.shape[1] + 1

    run = compiled(f, dynamic=True)
    for length in range(20, 400, 37):
        torch.testing.assert_close(run(rand(3, length)), f(rand(3, length)))
    assert len(compilations) <= 4


def test_a_length_that_is_padded_to_whole_chunks_fuses():
    def f(x):
        chunks = F.pad(x, (0, (4 - len(x) % 4) % 4)).view(-1, 4)
        return (chunks * 2).view(len(chunks), -1).cumsum(1)

    run = compiled(f, dynamic=True)
    for length in (9, 15, 16, 21):
        with report() as seen:
            torch.testing.assert_close(run(rand(length)), f(rand(length)))
        assert not seen.left


def test_a_backward_pass_takes_symbolic_sizes():
    same_as_eager(F.layer_norm, rand(6, 10, grad=True), [10], rand(10, grad=True), dynamic=True)


def test_sizes_whose_products_are_equal_still_fuse():
    x, y = rand(3, 5), rand(3, 5, seed=1)
    for operand in (x, y):
        torch._dynamo.mark_dynamic(operand, [0, 1])
    run = compiled(lambda x, y: x.flatten() + y.flatten())
    with report() as seen:
        assert torch.equal(run(x, y), (x + y).flatten())
    assert not seen.left
    assert torch.equal(run(x, y.view(5, 3)), (x + y).flatten())


def test_a_size_that_depends_on_data_stays_with_pytorch():
    def f(x):
        return (x * 2)[x > 0].exp().sum() + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), report() as seen:
        torch.testing.assert_close(compiled(f)(rand(9)), f(rand(9)))
    assert seen.left["aten.exp"] == "a size that depends on data"


def test_a_changing_float_is_passed_by_value(compilations):
    f, x = compiled(lambda x, scale: x * scale), rand(7)
    for scale in (1.0, 2.0, 7.0, 0.1, 1.0):
        torch.testing.assert_close(f(x, scale), x * scale)
    assert len(compilations) == 2


def _scale_then_read(x, y):
    before = y @ x
    x.mul_(2)
    return before, x + y


def _swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def _transpose_in_place(x, y):
    x.copy_(x.t() + y)


def _update_views(x, y):
    x[1:, 2].add_(1)
    x[0] = y[1]
    return x.sum(0)


def _read_old_values_late(x, y):
    old = x * 1
    x.index_put_((torch.arange(2, device=x.device),), y[:2])
    return (x @ y) + old


def _shift_in_place(x, y):
    x[1:] = x[:-1].clone()


@pytest.mark.parametrize(
    ("f", "left"),
    [
        (_scale_then_read, ["mm"]),
        (_swap, []),
        (_transpose_in_place, []),
        (_update_views, []),
        (_read_old_values_late, ["mm"]),
        (_shift_in_place, []),
    ],
)
def test_arguments_are_updated_as_in_eager(f, left):
    same_as_eager(f, rand(4, 4), rand(4, 4, seed=1), left=left)


def test_a_gradient_sees_a_buffer_as_it_was_before_its_update():
    def f(x, mean):
        y = (x - mean).sin()
        mean.lerp_(x.detach()[0], 0.5)
        return y

    same_as_eager(f, rand(4, 8, grad=True), rand(8))


def test_a_cache_is_updated_in_place():
    def f(keys, values, at, new):
        keys[:, at] = new * 2
        values[:, 3:4] = new + 1
        return keys @ values.mT

    args = (rand(2, 8, 4), rand(2, 8, 4, seed=1), indices(5), rand(2, 1, 4))
    seen = same_as_eager(f, *args, left=["bmm"])
    assert seen.fused["aten.index_put_"] == seen.fused["slice_scatter_"] == 1
    assert "aten.copy_" not in seen.fused


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pytest.param(torch.optim.SGD, marks=on_gpu)])
def test_an_optimizer_step_matches_eager(kind):
    def train(wrap):
        weights = [rand(4, 6, grad=True), rand(4, 6, seed=1, grad=True), rand(5, grad=True)]
        step = wrap(kind(weights, lr=0.1, weight_decay=0.1, foreach=True).step)
        for seed in range(3):
            for w in weights:
                w.grad = rand(*w.shape, seed=seed)
            step()
        return weights

    with report() as seen:
        torch.testing.assert_close(
            train(lambda f: compiled(f, fullgraph=False)), train(lambda f: f), rtol=1e-4, atol=1e-4
        )
    assert seen.fused["aten.copy_"] >= 3


def test_small_updates_of_many_tensors_share_launches():
    def f(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=-0.5)

    seen = same_as_eager(f, *([rand(6, seed=10 * k + i) for i in range(9)] for k in range(2)))
    assert seen.graphs[0].launches == 2


def test_cross_entropy_stores_nothing_but_the_gradient():
    def f(logits, target):
        return F.cross_entropy(logits.float(), target, ignore_index=3)

    seen = same_as_eager(f, rand(4, 33, dtype=BF16, grad=True), indices(0, 3, 32, 7))
    backward = seen.graphs[1]
    assert backward.launches <= 2 and backward.regions == 1
    assert backward.fused["aten.eq"] == 1 and backward.fused["aten.sum"] <= 1


def test_an_unused_output_gets_no_gradient_tensor(compilations):
    x = rand(4, 8, grad=True)
    run = compiled(lambda x: (x * 3, x.sin().sum()))
    run(x)[1].backward()
    torch.testing.assert_close(x.grad, x.cos())
    function = compilations[-1].body.block.last_op
    assert sorted(argument.type.data.rank for argument in function.body.args) == [0, 2]
    torch.testing.assert_close(torch.autograd.grad(run(x)[0].sum(), x)[0], torch.full_like(x, 3))


def test_an_unused_output_that_fuser_cannot_hold_counts_as_zero():
    x = rand(6, grad=True)
    compiled(lambda x: (x * 1j, x.sin()), dynamic=True)(x)[1].sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_tensors_are_dropped_after_their_last_use():
    seen, alive = [], []

    @torch.library.custom_op("fuser_test::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(ref() is not None for ref in seen))
        seen.append(weakref.ref(x.untyped_storage()))
        return x.clone()

    watch.register_fake(torch.empty_like)
    watch.register_autograd(lambda context, gradient: watch(gradient))

    def f(x):
        for _ in range(3):
            x = watch(x * 2)
        return x + 1

    compiled(f)(rand(8, grad=True)).sum().backward()
    assert alive == [0] * 6


def test_autocast_matches_eager():
    def f(x, w):
        with torch.autocast(DEVICE, BF16):
            return F.linear(x, w).relu()

    same_as_eager(f, rand(4, 8, grad=True), rand(6, 8, grad=True), left=["mm"])


def test_a_backward_pass_ignores_the_autocast_around_it():
    x, w = rand(4, 8, grad=True), rand(8, 6)
    y = compiled(lambda x: x.sin() @ w)(x).sum()
    with torch.autocast(DEVICE, BF16):
        y.backward()
    torch.testing.assert_close(x.grad, x.cos() * w.sum(1))


def test_half_precision_may_skip_rounding_between_ops():
    x = rand(64, dtype=BF16)
    assert torch.equal(compiled(lambda x: (x + 100) - 100)(x), (x + 100) - 100)
    unrounded = compiled(lambda x: (x + 100) - 100, round_each_op=False)(x)
    assert torch.equal(unrounded, ((x.float() + 100) - 100).to(BF16))


def test_dropout_follows_the_generator():
    f, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), rand(4000, grad=True)
    torch.manual_seed(1)
    (first, other), (second, _) = f(x), f(x)
    torch.manual_seed(1)
    assert torch.equal(first, f(x)[0])
    assert not torch.equal(first, second) and not torch.equal(first, other)
    assert 0.22 < (first == 0).float().mean() < 0.28
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) / 0.75)


def test_random_numbers_have_their_distributions():
    u, n = compiled(lambda x: (torch.rand_like(x), torch.randn(4000, device=DEVICE)))(rand(4000))
    assert 0 <= u.min() < u.max() < 1
    moments = torch.stack([u.mean(), u.var(), n.mean(), n.var()]).cpu()
    torch.testing.assert_close(moments, torch.tensor([1 / 2, 1 / 12, 0, 1]), rtol=0.1, atol=0.06)


@pytest.mark.parametrize("inside", [True, False])
def test_checkpointing_replays_the_same_mask(inside):
    def block(x):
        return F.dropout(x, 0.5).exp()

    def saving(f):
        return lambda x: checkpoint(f, x, use_reentrant=False)

    x = rand(256, grad=True)
    y = (compiled(saving(block)) if inside else saving(compiled(block)))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y * (y != 1))


@on_gpu
def test_a_cuda_graph_replays_with_new_inputs_and_new_masks():
    f, x = compiled(lambda x: F.dropout(x.softmax(1), 0.5)), rand(64, 256)
    f(x)
    graph, masks = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        y = f(x)
    for seed in range(3):
        x.copy_(rand(64, 256, seed=seed))
        graph.replay()
        torch.testing.assert_close(y, 2 * x.softmax(1) * (y != 0))
        masks.add(tuple((y != 0).flatten().tolist()))
    assert len(masks) == 3


def test_a_higher_order_op_stays_with_pytorch():
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    with report() as seen:
        torch.testing.assert_close(compiled(f)(rand(5)), f(rand(5)))
    assert "cond" in seen.left


def test_a_constant_tensor_is_read():
    def f(x):
        x[:, 0] = 3
        return torch.where(x > 0, torch.tensor(0.5), torch.tensor([1.0, 2.0, 3.0], device=DEVICE))

    same_as_eager(f, rand(2, 3))


def test_decompositions_keep_the_strides_of_pytorchs_kernels():
    p, q = (rand(5, 4, seed=seed).sigmoid().T for seed in (0, 1))
    same_as_eager(lambda p, q: F.binary_cross_entropy(p, q.contiguous(), reduction="none"), p, q)
    x = rand(2, 3, 4).mT.contiguous().mT
    same_as_eager(lambda x: F.batch_norm(x, None, None, training=True), x)


def test_the_regions_of_the_backward_pass_are_foreseen(monkeypatch):
    def f(x, w):
        return (F.layer_norm(x, w.shape, w).sin() @ x.T).softmax(-1)

    foreseen, threshold = [], gc.get_threshold()
    monkeypatch.setattr(workers, "are_running", lambda: True)
    monkeypatch.setattr(variants, "build_ahead", lambda modules, *_: foreseen.extend(modules))
    with report() as seen:
        x, w = rand(6, 8, grad=True), rand(8, grad=True)
        got, want = (torch.autograd.grad(g(x, w)[0, 1], (x, w)) for g in (compiled(f), f))
    torch.testing.assert_close(got, want)
    names = [region.name for region in seen.regions]
    assert (
        seen.graphs[-1].programs and [entry_point(module).sym_name for module in foreseen] == names
    )
    assert gc.get_threshold() == threshold
