"""Each fast operation against its reference implementation. Those that need a GPU run on it when there is one."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.kernels import attention, cross_entropy, grouped_matmul, linear, matmul
from megatron.kernels.attention import AttentionPlan, attend, choose_backend, plain_attention, plan_attention
from megatron.kernels.cross_entropy import LossOptions, fused_head_loss, plain_head_loss
from megatron.kernels.fp8 import cast_once, fp8_linear, require_fp8
from megatron.messages import UserError
from megatron.model.recompute import HostOffload

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random(*shape, device="cpu", dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, dtype).requires_grad_()


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_fused_loss_matches_the_plain_one(device, dtype, bound, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CACHED_LOGITS", 1000)
    options = LossOptions(0.01, chunk_tokens=10, kernel=cross_entropy.choose_kernel(torch.device(device), None))
    inputs = [random(*shape, device=device, dtype=dtype) for shape in [(37, 16), (301, 16), (301,)]]
    labels = torch.arange(37, device=device) * 8
    weights = (labels % 3 > 0).float()
    results = []
    for head_loss, cast in [(fused_head_loss, dtype), (plain_head_loss, torch.float32)]:
        objective, losses = head_loss(*(x.to(cast) for x in inputs), labels, weights, options)
        results.append([objective, losses, *torch.autograd.grad(objective * 0.37, inputs)])
    assert max(map(relative_error, *results)) < bound


@pytest.mark.parametrize(("cap", "biased"), [(None, True), (None, False), (3.0, True)])
def test_padded_logit_rows_change_nothing(cap, biased, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: False)
    monkeypatch.setattr(cross_entropy, "_CACHED_LOGITS", 4096)
    hidden, weight, bias = (random(*shape) for shape in [(37, 16), (1024, 16), (1024,)])
    assert not matmul.padded_matmul(hidden.detach(), weight.detach().T).is_contiguous()
    kernel = cross_entropy.choose_kernel(hidden.device, None)
    options, results = LossOptions(0.01, cap, chunk_tokens=10, kernel=kernel, padded_logits=True), []
    for head_loss in (fused_head_loss, plain_head_loss):
        arguments = hidden, weight, bias if biased else None, torch.arange(37) * 28, torch.ones(37), options
        objective, losses = head_loss(*arguments)
        results.append([objective, losses, *torch.autograd.grad(objective, arguments[: 2 + biased])])
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [1, 63, 64, 65, 200])
def test_matmuls_of_any_number_of_rows_match_fp64(rows, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
    left, right, weight, total = (random(*shape).detach() for shape in [(rows, 24), (rows, 7), (24, 7), (24, 7)])
    expected_total = total.double() + left.double().T @ right.double()
    matmul.add_ragged_matmul(total, left, right)
    assert relative_error(total, expected_total) < 1e-6
    assert relative_error(matmul.ragged_matmul(left, weight), left.double() @ weight.double()) < 1e-6


@pytest.mark.parametrize("onednn", [False, True])
def test_the_loop_over_experts_matches_fp64_with_more_rows_than_a_tile(onednn, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
    choices = torch.tensor([0] * 600 + [2] * 257 + [3] * 5)[torch.randperm(862), None]  # expert 1 gets no token
    routes, _ = grouped_matmul.sort_by_expert(choices, 4)
    inputs = [random(*shape) for shape in [(862, 24), (4, 7, 24), (4, 24, 7)]]
    tokens, up, down = inputs
    [rows] = grouped_matmul.dispatch(tokens, routes, False, up)
    actual = grouped_matmul.combine(rows, routes, False, down)
    expected = torch.einsum("th,twh,tow->to", tokens.double(), up.double()[choices[:, 0]], down.double()[choices[:, 0]])
    results = [[output, *torch.autograd.grad(output.square().sum(), inputs)] for output in (actual, expected)]
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("height", "width"), [(300, 64), (64, 300), (400, 300)])
def test_a_weight_gradient_through_onednn_matches_fp64_and_has_dense_operands(height, width, monkeypatch):
    def linear(inputs, weight, *rest):
        assert weight.is_contiguous() or weight.T.is_contiguous()  # any other is very slow
        return onednn_linear(inputs, weight, *rest)

    onednn_linear = torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", linear)
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    grad, wide, total = (random(*shape).detach() for shape in [(70, height), (70, width + 5), (height, width)])
    inputs = wide[:, :width]
    expected = total.double() + grad.double().T @ inputs.double()
    matmul.add_matmul(total, grad.T, inputs)
    assert relative_error(total, expected) < 1e-6


def first_visible_of(lengths, window=None):
    starts = torch.tensor([0, *lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(lengths))
    return torch.maximum(starts, torch.arange(len(starts)) - (window or len(starts)) + 1)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=5), st.none() | st.integers(1, 500))
def test_the_block_mask_lists_exactly_the_blocks_with_visible_keys(lengths, window):
    first = torch.stack([first_visible_of(lengths, window), first_visible_of(lengths[::-1])])
    mask, length = attention.build_block_mask(first), sum(lengths)
    index = torch.arange(length)
    visible = (index <= index[:, None]) & (index >= first[:, :, None])
    for row in range(2):
        for block, queries in enumerate(visible[row].split(attention.FLEX_BLOCK)):
            tiles = queries.split(attention.FLEX_BLOCK, 1)
            partial = mask.kv_indices[row, 0, block, : mask.kv_num_blocks[row, 0, block]].tolist()
            whole = mask.full_kv_indices[row, 0, block, : mask.full_kv_num_blocks[row, 0, block]].tolist()
            assert sorted(partial + whole) == [number for number, tile in enumerate(tiles) if tile.any()]
            assert all(tiles[number].all() for number in whole)
        assert torch.equal(mask.mask_mod(torch.tensor(row), 0, index[:, None], index), visible[row])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_matches_plain_attention():
    query, key, value = random(2, 4, 150, 16), random(2, 2, 150, 16), random(2, 2, 150, 16).flip(2)
    first, slopes = first_visible_of([20, 130], 100).unsqueeze(0), torch.tensor([0.5, 0.1, 0.02, 0.0])
    for changes in ({"slopes": slopes}, {"cap": 0.7}, {"slopes": slopes, "cap": 0.7}):
        result = attend(*(part.detach() for part in (query, key, value)), plan_attention("flex", first, **changes))
        torch.testing.assert_close(result, plain_attention(query, key, value, AttentionPlan("plain", first, **changes)))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_cpu_attention_in_tiles_matches_plain_attention(dtype, bound):
    inputs = [random(2, 384, heads, 16, dtype=dtype).transpose(1, 2) for heads in (4, 2)]
    inputs.append(inputs[1].flip(2))
    results = []
    for name in ("flash", "plain"):
        mixed = attend(*inputs, AttentionPlan(name))
        results.append([mixed, *torch.autograd.grad(mixed, inputs, random(2, 4, 384, 16).to(dtype))])
    assert "TiledCpuFlash" in results[0][0].grad_fn.name()
    assert max(map(relative_error, *results)) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient", "flex", "tiled"])
def test_gpu_attention_matches_plain_attention(backend):
    inputs = [random(2, heads, 1100, 64, device="cuda", dtype=torch.float16) for heads in (4, 2, 2)]
    first = slopes = None
    if backend in ("flex", "tiled"):
        first = torch.stack([first_visible_of([300, 800]), first_visible_of([1100], 200)]).cuda()
        slopes = torch.tensor([0.5, 0.1, 0.02, 0.0], device="cuda")
    results = []
    for name in (backend, "plain"):
        mixed = attend(*inputs, plan_attention(name, first, slopes))
        results.append([mixed, *torch.autograd.grad(mixed.float().square().sum(), inputs)])
    assert max(map(relative_error, *results)) < 1e-2


@pytest.mark.parametrize(
    ("capability", "dtype", "masked", "dropout", "expected"),
    [
        ((9, 0), torch.bfloat16, False, 0, "cudnn"),
        ((8, 0), torch.bfloat16, False, 0.1, "flash"),
        ((8, 0), torch.float32, False, 0, "efficient"),
        ((7, 5), torch.float16, False, 0, "efficient"),
        ((9, 0), torch.bfloat16, True, 0, "flex"),
        ((9, 0), torch.bfloat16, True, 0.1, "tiled"),
        ((7, 5), torch.float16, True, 0, "tiled"),
    ],
)
def test_each_gpu_gets_a_kernel_that_honours_the_mask(capability, dtype, masked, dropout, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_backend("auto", torch.device("cuda"), dtype, 64, masked, dropout) == expected
    for_any_shape = {"cudnn": "flash", "flex": "tiled"}.get(expected, expected)
    assert choose_backend("auto", torch.device("cuda"), dtype, 64, masked, dropout, False) == for_any_shape
    if masked:
        with pytest.raises(UserError, match="attention_backend: flash"):
            choose_backend("flash", torch.device("cuda"), dtype, 64, masked, dropout)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_matmuls_stay_near_the_reference(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    inputs = [random(*shape, device=device, dtype=torch.bfloat16) for shape in [(2, 16, 64), (48, 64), (48,)]]
    results = []
    for layer in (fp8_linear, F.linear):
        outputs = layer(*inputs)
        # Far below e5m2's smallest value, so only a scaled cast keeps it.
        results.append([outputs, *torch.autograd.grad(outputs, inputs, 1e-8 * random(2, 16, 48).to(outputs))])
    errors = list(map(relative_error, *results))
    assert 0.005 < errors[0] < 0.05
    assert max(errors) < 0.08
    with cast_once([inputs[1]], compiled=False):
        outputs = fp8_linear(*inputs)
        once = [outputs, *torch.autograd.grad(outputs, inputs, 1e-8 * random(2, 16, 48).to(outputs))]
    torch.testing.assert_close(once, results[0], atol=0, rtol=0)
    assert not hasattr(inputs[1], "fp8")


def test_fp8_is_refused_without_the_hardware():
    with pytest.raises(UserError, match=r"8\.9 or later.*a CPU"):
        require_fp8(torch.device("cpu"))


@pytest.mark.parametrize("device", DEVICES)
def test_offloaded_inputs_leave_the_device_and_come_back(device):
    start = random(256, 256, device=device)
    offload, hidden, inputs = HostOffload(), start * 1, []
    for _ in range(4):
        inputs.append(torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage()))
        with offload.hooks():
            hidden = torch.utils.checkpoint.checkpoint(torch.sin, hidden, use_reentrant=False)
    offload.finish()
    assert all(reference.expired() for reference in inputs)
    expected = torch.autograd.grad(start.sin().sin().sin().sin().sum(), start)
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), start), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("addend", [None, (300,), (2, 50, 300)], ids=str)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_linear_layer_matches_torchs_and_adds_to_the_sum(device, onednn, addend, dtype, bound, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: onednn)
    monkeypatch.setattr(matmul, "_PIECE_ELEMENTS", 1)
    shapes = [(50, 2, 72), (300, 72), *[addend] * bool(addend)]
    inputs, weight, *rest = leaves = [random(*shape, device=device, dtype=dtype) for shape in shapes]
    arguments, incoming = (inputs.transpose(0, 1), weight, *(rest or [None])), random(2, 50, 300).to(weight)
    results = []
    for layer in (linear.linear, linear.plain_linear):
        outputs = layer(*arguments)
        results.append([outputs, *torch.autograd.grad(outputs, leaves, incoming)])
    assert max(map(relative_error, *results)) < bound
    total = torch.ones_like(weight, dtype=torch.float32)
    linear.attach_gradient_sum(weight, total)
    linear.linear(*arguments).backward(incoming)
    assert weight.grad is None
    assert relative_error(total - 1, results[1][2]) < bound


@pytest.mark.parametrize(
    ("features", "faster"), [({"sse4a", "avx512_f"}, True), ({"sse4a", "avx2"}, False), ({"avx512_f"}, False)]
)
def test_the_choice_of_library_follows_from_the_kind_of_cpu(monkeypatch, features, faster):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert matmul.onednn_is_faster.__wrapped__() is (faster and torch.backends.mkl.is_available())
