"""Layers of vision, speech, state-space and recommendation models, which must not end a region."""

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, compiled, rand, same_as_eager

from fuser.torch_backend import report

on_gpu = pytest.mark.needs_gpu
BF16 = torch.bfloat16
CONVOLUTIONS = ["convolution", "convolution_backward"]


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": (2.0, 3.0)},
        {"size": (5, 2), "mode": "bilinear"},
        pytest.param({"size": (4, 9), "mode": "bilinear", "align_corners": True}, marks=on_gpu),
    ],
    ids=["nearest", "bilinear", "corners"],
)
def test_the_gradient_of_interpolate_is_gathered(settings):
    x = rand(1, 2, 3, 5, grad=True)
    seen = same_as_eager(lambda x: F.interpolate(x, **settings), x, tolerance=1e-5)
    assert "aten.index_put" not in seen.fused and seen.graphs[1].launches <= 2


def test_interpolating_to_the_same_size_is_a_copy():
    def resize(x):
        return F.interpolate(x, (3, 5), mode="bilinear")

    assert same_as_eager(resize, rand(1, 2, 3, 5)).fused.keys() == {"aten.copy"}


def causal(x, weights):
    return F.conv1d(x.mT, weights, padding=2, groups=4)[..., :-2].relu()


def widely_padded(x, weights):
    return F.conv1d(x.mT, weights, padding=5, dilation=2, groups=4)


@pytest.mark.parametrize("mix, dynamic", [(causal, None), (widely_padded, True)])
def test_a_short_filter_of_each_channel_fuses(mix, dynamic):
    weights = torch.nn.Parameter(rand(4, 1, 3))
    same_as_eager(mix, rand(2, 7, 4, grad=True), weights, dynamic=dynamic, tolerance=1e-5)


def test_a_network_of_sequences_runs_channels_last():
    def network(x, weights):
        y = F.conv1d(x, weights, padding=1).relu()
        return F.conv1d(y, weights, stride=2)

    args = rand(2, 8, 6).round().requires_grad_(), rand(8, 8, 3).round().requires_grad_()
    # cuDNN multiplies in TF32 or not, by the layout, and the result's gradient is not exact in it.
    seen = same_as_eager(network, *args, left=CONVOLUTIONS, tolerance=2e-2)
    assert any("[2, 8, 1, 6], f32, strides [48, 1, 48, 8]" in r.ir("tensor") for r in seen.regions)


def test_windows_are_shifted_and_pooled_without_a_check_of_their_indices():
    def f(x):
        y = x.roll((1, -7), (2, 3))
        return F.adaptive_avg_pool2d(y, 2), F.avg_pool2d(y, 40, ceil_mode=True)

    seen = same_as_eager(f, rand(1, 2, 6, 6, grad=True))
    assert not any("require" in region.ir("tensor") for region in seen.regions)


def test_patches_are_cut_out_by_a_kernel():
    same_as_eager(lambda x: F.unfold(x, 2, padding=1), rand(1, 2, 3, 3))


def test_the_gradient_of_a_weight_norm_fuses():
    same_as_eager(torch._weight_norm, rand(3, 4, grad=True), rand(3, 1, grad=True))


def test_whole_channels_are_dropped_by_a_kernel():
    with report() as seen:
        y = compiled(lambda x: F.dropout1d(x, 0.25))(torch.ones(8, 128, 2, device=DEVICE))
    assert seen.left.keys() == {"aten.randint"} and torch.equal(y[..., 0], y[..., 1])
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(y.mean() - 1) < 0.1


def test_a_repeated_tensor_is_row_major_whatever_its_source():
    same_as_eager(lambda x: x.t()[None].repeat(2, 1, 1).view(-1), rand(3, 4))


def test_a_batched_product_with_a_bias_stays_in_half_precision():
    def scores(bias, x):
        return torch.baddbmm(bias, x, x.mT, alpha=0.5)

    args = rand(4, dtype=BF16), rand(2, 4, 8, dtype=BF16)
    seen = same_as_eager(scores, *args, left=["bmm"], tolerance=0.02)
    assert seen.graphs[0].regions == 1 and "[2, 4, 8]" not in seen.regions[0].ir("tensor")


def test_an_empty_tensor_that_is_filled_is_not_allocated_apart():
    def inverse(order):
        return torch.empty_like(order).index_put_((order,), torch.arange(6, device=DEVICE))

    same_as_eager(inverse, rand(6).argsort())


def test_bags_of_one_size_are_a_lookup_and_a_sum():
    def bags(index, table, weights):
        weighted = F.embedding_bag(index, table, mode="sum", per_sample_weights=weights)
        return weighted + F.embedding_bag(index, table)

    same_as_eager(bags, rand(4, 3).argsort(), rand(3, 5), rand(4, 3))


@pytest.mark.parametrize("minlength", [4, 2])
def test_chosen_experts_are_counted_by_a_kernel_if_they_all_have_a_bin(minlength):
    def load(scores):
        return torch.bincount(scores.topk(2).indices.flatten(), minlength=minlength)

    with report() as seen:
        assert torch.equal(compiled(load)(scores := rand(5, 4)), load(scores))
    assert not seen.left if minlength == 4 else "aten.bincount" in seen.left


def test_the_casts_of_weights_and_of_their_gradients_share_launches():
    def layers(x, weights):
        for weight in weights:
            x = x @ weight.float()
        return x

    weights = [rand(8, 8, dtype=BF16, seed=i, grad=True) for i in range(3)]
    seen = same_as_eager(layers, rand(4, 8), weights, left=["mm"])
    assert [graph.launches for graph in seen.graphs] == [1, 1]


def test_a_skip_connection_of_changing_length_fuses():
    def skip(x):
        return x + x[:, ::2].repeat_interleave(2, 1)

    run = compiled(skip, dynamic=True)
    with report() as seen:
        for x in (rand(3, 6), rand(3, 10)):
            torch.testing.assert_close(run(x), skip(x))
    assert len(seen.graphs) == 1 and not seen.left


def test_a_region_reads_a_size_beside_tensors():
    def f(x, y):
        return (x @ y) * (x.shape[0] / y.shape[1])

    same_as_eager(f, rand(3, 4), rand(4, 5), left=["mm"], dynamic=True)


def test_rows_that_a_sort_has_spread_over_experts_are_gathered_back():
    def experts(x, choices):
        tokens = choices.argsort() // 2
        return torch.ones_like(x).index_add(0, tokens, x[tokens].cumsum(0))

    seen = same_as_eager(experts, rand(3, 4, grad=True), rand(6), tolerance=1e-5)
    assert not {"aten.index_add", "aten.index_put"} & seen.fused.keys()


def test_long_rows_that_are_put_into_a_constant_are_not_stored():
    def restore(rows, places):
        return rows.new_full((4, 32), 2.0).index_put((places,), rows).sum(1)

    seen = same_as_eager(restore, rand(3, 32), torch.tensor([2, -1, 0], device=DEVICE))
    buffers = [x for x in seen.regions[0].ir().splitlines() if "tensor.empty" in x]
    assert buffers and not any("32]" in buffer for buffer in buffers)


def test_the_keys_and_values_of_a_cache_are_written_by_one_region():
    def decode(keys, values, length, x):
        place = length + torch.arange(1, device=DEVICE)
        length += 1
        keys.index_copy_(1, place, x.sin())
        values.index_copy_(1, place, x.cos())
        return (keys * values).sum(1)

    length = torch.tensor(2, device=DEVICE)
    seen = same_as_eager(decode, rand(2, 5, 4), rand(2, 5, 4, seed=1), length, rand(2, 1, 4))
    assert seen.graphs[0].regions == 2 and seen.fused["aten.index_put_"] == 2


def test_a_relu_between_matmuls_saves_one_tensor_also_under_autocast():
    def mlp(x, up, down):
        return (x @ up).relu().float().clone().to(BF16) @ down

    args = [rand(*shape, dtype=BF16, grad=True) for shape in ((24, 8), (8, 40), (40, 8))]
    same_as_eager(mlp, *args, left=["mm"], matmul="torch")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(mlp, matmul="torch")(*args)
    assert len({x.data_ptr() for x in saved if x.numel() == 24 * 40}) == 1


def test_a_round_trip_that_is_returned_stays_a_copy():
    x = rand(4, dtype=BF16)
    first, second = compiled(lambda x: (y := x + 1, y.float().to(BF16)))(x)
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def test_a_round_trip_of_a_slice_has_its_own_memory():
    def f(x):
        return (x + 1)[2:].float().to(BF16).as_strided((3,), (2,), 0) * 2

    torch.testing.assert_close(compiled(f)(x := rand(4, 8, dtype=BF16)), f(x))
