"""The model against a second implementation, written from the definitions with no shared code."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.cost.model import stage_layers
from megatron.kernels import tiled_attention
from megatron.model import KVCache, LanguageModel
from megatron.model.positions import Rotary, alibi_slopes

SMALL = {
    "num_layers": 2,
    "hidden_size": 24,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
    "padded_vocab_size": 50,
}
VARIANTS = [
    {},
    {"pos_emb": "none", "norm": "non_parametric_layernorm", "activation": "relu", "no_weight_tying": True},
    {"pos_emb": "alibi", "norm": "scalenorm", "activation": "mish", "use_bias_in_head": True},
    {"pos_emb": "alibi", "sliding_window_width": 5, "num_kv_heads": 2, "activation": "softsign"},
    {"pos_emb": "rotary", "rotary_pct": 0.5, "gpt_j_residual": True, "use_bias_in_mlp": False, "activation": "swish"},
    {"pos_emb": "rotary", "gpt_j_residual": True, "gpt_j_tied": True, "bias_gelu_fusion": True},
    {"pos_emb": "rotary", "use_qk_layernorm": True, "norm": "rmsnorm", "num_kv_heads": 3, "head_dim": 8},
    {"use_qk_layernorm": True, "activation": "geglu", "bias_gelu_fusion": True},
    *({"activation": name} for name in ("reglu", "swiglu", "bilinear", "glu", "silu")),
]
RMS = {"norm": "rmsnorm", "use_qk_layernorm": True}
# Those that no family of `transformers` has, or has together.
NEWER_VARIANTS = [
    {"pos_emb": "sinusoidal", "scale_embeddings": True, "norm_placement": "both", "logit_softcap": 2.0},
    {"pos_emb": "rpe", "rpe_num_buckets": 6, "rpe_max_distance": 11, "num_kv_heads": 2, "attention_softcap": 1.5},
    {"attention_config": ["local", "global"], "sparsity_config": {"block": 3, "num_local_blocks": 5}, "clip_qkv": 1.0},
    {"pos_emb": "alibi", "attention_softcap": 1.0, "attention_scale": 0.3, "attention_output_gate": True},
    {**RMS, "qk_norm_across_heads": True, "zero_centered_gains": True, "norm_placement": "after"},
]
VARIANTS += NEWER_VARIANTS
ACTIVATIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "tanh_gelu": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clamp(min=0),
    "softsign": lambda x: x / (1 + x.abs()),
    "silu": lambda x: x / (1 + (-x).exp()),
    "mish": lambda x: x * (1 + x.exp()).log().tanh(),
    "glu": lambda x: 1 / (1 + (-x).exp()),
    "bilinear": lambda x: x,
}
SAME_AS = {"swish": "silu", "swiglu": "silu", "geglu": "gelu", "reglu": "relu"}


def build(keys, **compute):
    """With random gains and biases, and weights large enough for attention to matter."""
    generator = torch.Generator().manual_seed(0)
    model = LanguageModel(ModelConfig(**{**SMALL, **keys}), ComputeConfig(**compute))
    return model.materialize(
        lambda name, spec: torch.randn(spec.shape, generator=generator) * 0.3 + (spec.role == "gain")
    )


def random_tokens(rows=2, length=19):
    return torch.randint(50, (rows, length), generator=torch.Generator().manual_seed(1))


def definition(config, weights, tokens):
    """One sequence's logits, in float64."""
    weights = {name: value.double() for name, value in weights.items()}
    index = torch.arange(len(tokens))
    distance = index[:, None] - index

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def capped(x, cap):
        return cap * torch.tanh(x / cap) if cap else x

    def norm(name, x):
        if config.norm == "scalenorm":
            return x / x.norm(dim=-1, keepdim=True) * weights[f"{name}.weight"]
        x = x if config.norm == "rmsnorm" else x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + config.norm_epsilon).sqrt()
        return x * (weights.get(f"{name}.weight", 1) + config.zero_centered_gains) + weights.get(f"{name}.bias", 0)

    def turn(x):
        half = config.rotary_dim // 2
        angles = index[:, None] * config.rotary_emb_base ** (-torch.arange(half).double() / max(half, 1))
        turned = torch.complex(x[:, :half], x[:, half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[:, 2 * half :]], 1)

    def attend(name, x, kind):
        group = config.num_attention_heads // config.kv_heads
        rows = linear(f"{name}.qkv", x).view(len(x), config.kv_heads, group + 2, -1)
        queries, keys, heads = rows[:, :, :-2].flatten(1, 2), rows[:, :, -2], []
        if config.use_qk_layernorm:
            first = 1 if config.qk_norm_across_heads else 2
            queries = norm(f"{name}.query_norm", queries.flatten(first)).view(queries.shape)
            keys = norm(f"{name}.key_norm", keys.flatten(first)).view(keys.shape)
        for head in range(config.num_attention_heads):
            parts, clip = (queries[:, head], keys[:, head // group], rows[:, head // group, -1]), config.clip_qkv
            query, key, value = (part.clamp(-clip, clip) if clip else part for part in parts)
            scores = turn(query) @ turn(key).T * (config.attention_scale or query.shape[1] ** -0.5)
            scores = capped(scores, config.attention_softcap)
            if config.pos_emb == "rpe":
                from transformers.models.t5.modeling_t5 import T5Attention

                sizes = config.rpe_num_buckets, config.rpe_max_distance
                buckets = T5Attention._relative_position_bucket(-distance, False, *sizes)
                scores = scores + weights["contexts.relative.weight"][buckets, head] * math.sqrt(query.shape[1])
            if config.pos_emb == "alibi":
                scores = scores - [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8][head] * distance
            hidden = (distance < 0) | (distance >= (config.sliding_window_width or len(x)))
            if kind == "local":
                blocks = index // config.sparsity_config.block
                hidden |= blocks[:, None] - blocks > config.sparsity_config.num_local_blocks // 2
            heads.append(scores.masked_fill(hidden, -math.inf).softmax(1) @ value)
        gate = linear(f"{name}.gate", x).sigmoid() if config.attention_output_gate else 1
        return linear(f"{name}.out", torch.cat(heads, 1) * gate)

    def feed(name, x):
        tanh = config.activation == "gelu" and config.bias_gelu_fusion
        act = ACTIVATIONS["tanh_gelu" if tanh else SAME_AS.get(config.activation, config.activation)]
        up = linear(f"{name}.up", x)
        return linear(f"{name}.down", up * act(linear(f"{name}.gate", x)) if config.gated else act(up))

    def before(name, x):
        return x if config.norm_placement == "after" else norm(f"{name}_norm", x)

    def after(name, x):
        return x if config.norm_placement == "before" else norm(f"{name}_post_norm", x)

    x = weights["embed.weight"][tokens] * (math.sqrt(config.hidden_size) if config.scale_embeddings else 1)
    x = x + (weights["positions.weight"][index] if config.pos_emb == "learned" else 0)
    if config.pos_emb == "sinusoidal":
        angles = index[:, None] / 10000 ** (torch.arange(0, config.hidden_size, 2).double() / config.hidden_size)
        x = x + torch.cat([angles.sin(), angles.cos()], 1)
    for layer, kind in zip(range(config.num_layers), itertools.cycle(config.attention_config)):
        attention, mlp = f"blocks.{layer}.attention", f"blocks.{layer}.mlp"
        mixed = x + after(attention, attend(attention, before(attention, x), kind))
        normed = before(attention if config.gpt_j_tied else mlp, x if config.gpt_j_residual else mixed)
        x = mixed + after(mlp, feed(mlp, normed))
    head = weights["head.weight" if config.no_weight_tying else "embed.weight"]
    return capped(norm("final_norm", x) @ head.T + weights.get("head.bias", 0), config.logit_softcap)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_attention, "QUERY_TILE", 4)


@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_logits_follow_the_definition_on_every_attention_path(keys, small_tiles):
    tokens = random_tokens()
    for backend in ("auto", "tiled", "plain"):
        model = build(keys, attention_backend=backend)
        expected = torch.stack([definition(model.config, model.canonical_parameters(), row) for row in tokens])
        torch.testing.assert_close(model(tokens).double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("keys", VARIANTS[:7] + NEWER_VARIANTS, ids=str)
@torch.no_grad()
def test_a_padded_cache_gives_the_logits_of_whole_sequences(keys, small_tiles):
    model, tokens = build(keys), random_tokens()
    cache = KVCache(2, 19)
    cache.start_batch(padding=[0, 6])
    pieces = [model.logits(model.hidden_states(piece, cache=cache)) for piece in tokens.split([9, 1, 6, 1, 1, 1], 1)]
    cached = torch.cat(pieces, 1)
    torch.testing.assert_close(cached[0], model(tokens[:1])[0], atol=2e-5, rtol=0)
    torch.testing.assert_close(cached[1, 6:], model(tokens[1:, 6:])[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["auto", "tiled", "plain"])
@pytest.mark.parametrize("keys", [VARIANTS[0], VARIANTS[3], VARIANTS[6], *NEWER_VARIANTS[:3]], ids=str)
def test_a_packed_document_moves_no_logit_of_another(keys, backend, small_tiles):
    model, tokens = build(keys, attention_backend=backend), random_tokens(1)
    segments = torch.tensor([[0] * 7 + [1] * 12])
    positions = torch.tensor([[*range(7), *range(12)]])

    def second_document(packed):
        return model.logits(model.hidden_states(packed, positions, segments))[:, 7:]

    altered = torch.cat([(tokens[:, :7] + 1) % 50, tokens[:, 7:]], 1)
    assert torch.equal(second_document(altered), second_document(tokens))
    torch.testing.assert_close(second_document(tokens), model(tokens[:, 7:]), atol=2e-5, rtol=0)


def loss_and_gradients(model, tokens, masked=False):
    torch.manual_seed(0)
    segments = (torch.arange(tokens.shape[1]) // 8).expand_as(tokens) if masked else None
    weights = (tokens % 5 > 0).float()
    loss = model.loss(model.hidden_states(tokens, None, segments), tokens.roll(1), weights, 0.01)[0] / weights.sum()
    loss.backward()
    return {"loss": loss, **{name: value.grad for name, value in model.canonical_parameters().items()}}


RECOMPUTE = {"checkpoint_activations": True}
MEMORY_SAVERS = [
    {"loss_chunk_tokens": 7},
    {"mlp_tile_tokens": 5},
    RECOMPUTE,
    {**RECOMPUTE, "checkpoint_num_layers": 2},
    {**RECOMPUTE, "recompute_granularity": "selective"},
    {**RECOMPUTE, "recompute_granularity": "selective", "mlp_tile_tokens": 5},
    {**RECOMPUTE, "recompute_granularity": "selective", "checkpoint_in_cpu": True},
    {**RECOMPUTE, "checkpoint_in_cpu": True, "mlp_tile_tokens": 5},
]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("compute", MEMORY_SAVERS, ids=str)
def test_saving_memory_leaves_loss_and_gradients_alone(compute, masked, small_tiles):
    keys = {"pos_emb": "rotary", "activation": "swiglu", "num_kv_heads": 2, "num_layers": 3, "hidden_dropout": 0.1}
    plain = loss_and_gradients(build(keys, fused_loss=False, attention_backend="plain"), random_tokens(), masked)
    torch.testing.assert_close(
        loss_and_gradients(build(keys, **compute), random_tokens(), masked), plain, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("keys", NEWER_VARIANTS, ids=str)
def test_the_newer_variants_gradients_follow_the_definition(keys, small_tiles):
    tokens, plain = random_tokens(), build(keys)
    weights, counted = plain.canonical_parameters(), (tokens % 5 > 0).float()
    logits = torch.stack([definition(plain.config, weights, row) for row in tokens])
    losses = F.cross_entropy(logits.mT, tokens.roll(1), reduction="none") + 0.01 * logits.logsumexp(-1) ** 2
    loss = (losses * counted).sum() / counted.sum()
    loss.backward()
    expected = {"loss": loss.float(), **{name: value.grad for name, value in weights.items()}}
    for compute in ({"fused_loss": False, "attention_backend": "plain"}, *MEMORY_SAVERS[::5], MEMORY_SAVERS[-1]):
        torch.testing.assert_close(loss_and_gradients(build(keys, **compute), tokens), expected, atol=2e-5, rtol=0)


def test_recomputation_replays_attention_dropout(small_tiles):
    keys = {"attention_dropout": 0.3}
    expected = loss_and_gradients(build(keys), random_tokens())
    assert expected["loss"] != loss_and_gradients(build({}), random_tokens())["loss"]
    for granularity in ("full", "selective"):
        model = build(keys, **RECOMPUTE, recompute_granularity=granularity)
        torch.testing.assert_close(loss_and_gradients(model, random_tokens()), expected, atol=1e-6, rtol=0)


@pytest.mark.compiled
@pytest.mark.parametrize(
    "compute", [{}, {**RECOMPUTE, "recompute_granularity": "selective"}, MEMORY_SAVERS[-1]], ids=str
)
def test_compiled_blocks_match_and_compile_once(compute):
    keys = {"pos_emb": "rotary", "num_kv_heads": 2, "gpt_j_residual": True, "num_layers": 3}
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    model, tokens = build(keys, **compute), random_tokens(length=20)
    model.compile_blocks(counting_backend)
    torch.testing.assert_close(
        loss_and_gradients(model, tokens), loss_and_gradients(build(keys), tokens), atol=1e-5, rtol=0
    )
    with torch.no_grad():
        model.eval()(tokens[:, :7])
    loss_and_gradients(model.train(), tokens)
    assert len(graphs) == (2 if "mlp_tile_tokens" in compute else 1)


@pytest.mark.compiled
@pytest.mark.parametrize(("granularity", "hidden_states"), [("full", 1), ("selective", 2.25)])
def test_a_compiled_block_stores_no_more_than_its_recomputation_allows(granularity, hidden_states):
    torch._dynamo.reset()
    keys = {"pos_emb": "none", "activation": "swiglu", "num_layers": 1}
    model, saved = build(keys, **RECOMPUTE, recompute_granularity=granularity), {}
    model.compile_blocks("aot_eager_decomp_partition")
    model.final_norm = None

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = model.hidden_states(torch.zeros(8, 64, dtype=torch.long))
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    assert sum(saved.values()) == pytest.approx(hidden_states * hidden.nbytes, rel=0.2)


def test_no_tensor_is_a_square_of_the_sequence_or_holds_all_logits(monkeypatch):
    monkeypatch.setattr(tiled_attention, "QUERY_TILE", 16)
    length, largest, saved = 512, [], []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **(keywords or {}))
            largest.extend(item.numel() for item in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(item))
            return result

    def note(tensor):
        saved.append(tensor)
        return tensor

    tokens = random_tokens(1, length)
    sizes = {"padded_vocab_size": 512, "num_layers": 1, "max_position_embeddings": length}
    for keys, masked in [({}, False), ({}, True), (VARIANTS[3], False), ({"attention_dropout": 0.1}, False)]:
        saved.clear()
        with Sizes(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss_and_gradients(build({**keys, **sizes}, loss_chunk_tokens=32), tokens, masked)
        assert max(largest) < length * length / 4
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
        assert sum(storages.values()) < 4 * 600 * length


def test_rotary_tables_stay_exact_in_a_bfloat16_model():
    config = ModelConfig(**{**SMALL, "pos_emb": "rotary", "head_dim": 64})
    positions = torch.tensor([[256, 257, 1857, 32767]])
    cos, sin = LanguageModel(config).initialize(0).bfloat16().contexts.rotary.tables(positions)
    angles = positions.double().view(1, 4, 1, 1) * 10000 ** (-torch.arange(32).double() / 32)
    torch.testing.assert_close(
        torch.stack([cos, sin]).double(), torch.stack([angles.cos(), angles.sin()]), atol=1e-2, rtol=0
    )
    assert (cos[0, 0] - cos[0, 1]).abs().max() > 0.3
    assert Rotary(config).frequencies.dtype == torch.float32


@pytest.mark.parametrize("heads", [1, 8, 12, 20])
def test_alibi_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    torch.testing.assert_close(alibi_slopes(heads), build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1])


@pytest.mark.parametrize(
    ("method", "deviation"),
    [
        ("normal", 0.05),
        ("scaled_normal", 0.05 / math.sqrt(2 * 3)),
        ("single_residual_scaled_normal", 0.05 / math.sqrt(3)),
        ("small_init", math.sqrt(2 / (5 * 96))),
        ("wang_init", 2 / (3 * math.sqrt(96))),
        ("xavier_uniform", math.sqrt(2 / (96 + 384))),
        ("xavier_normal", math.sqrt(2 / (96 + 384))),
        ("orthogonal", math.sqrt(1 / 384)),
        ("scaled_orthogonal", math.sqrt(2 / 3 / 384)),
    ],
)
def test_each_init_method_gives_its_std_to_its_own_matrices(method, deviation):
    keys = {**SMALL, "num_layers": 3, "hidden_size": 96, "padded_vocab_size": 384, "no_weight_tying": True}
    keys |= {"init_method_std": 0.05, "init_method": "normal", "output_layer_init_method": "normal"}
    inputs = LanguageModel(ModelConfig(**{**keys, "init_method": method})).initialize(0).canonical_parameters()
    outputs = (
        LanguageModel(ModelConfig(**{**keys, "output_layer_init_method": method})).initialize(0).canonical_parameters()
    )
    names = ["embed.weight", "head.weight", "blocks.1.mlp.up.weight", "blocks.1.mlp.down.weight"]
    if not any(word in method for word in ("xavier", "orthogonal")):  # their spread depends on the shape
        names += ["blocks.1.attention.qkv.weight", "blocks.1.attention.out.weight"]
    for name in names:
        chosen, other = (outputs, inputs) if "down" in name or ".out." in name else (inputs, outputs)
        assert chosen[name].std().item() == pytest.approx(deviation, rel=0.02)
        assert other[name].std().item() == pytest.approx(0.05, rel=0.02)
    assert not torch.equal(inputs["blocks.0.mlp.up.weight"], inputs["blocks.1.mlp.up.weight"])
    assert F.l1_loss(inputs["final_norm.weight"], torch.ones(96)) == 0 == inputs["blocks.0.mlp.up.bias"].abs().sum()


def test_the_last_stage_has_fewer_blocks_because_it_runs_the_head():
    # The head of 384 x 32 weights is as much work as one block.
    config = ModelConfig(**{**SMALL, "num_layers": 7, "hidden_size": 32, "padded_vocab_size": 384})
    assert stage_layers(config, 4) == [range(2), range(2, 4), range(4, 6), range(6, 7)]


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_gpu_memory_holds_no_square_and_not_all_logits(masked):
    def step(length, **compute):
        keys = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "pos_emb": "rotary"}
        config = ModelConfig(**keys, padded_vocab_size=2**17, max_position_embeddings=length)
        model = LanguageModel(config, ComputeConfig(**compute)).initialize(0, "cuda", torch.float16)
        tokens = torch.arange(length, device="cuda")[None]
        torch.cuda.reset_peak_memory_stats()
        hidden = model.hidden_states(tokens, segment_ids=tokens // (length // 2) if masked else None)
        loss = model.loss(hidden, tokens.roll(1), torch.full_like(tokens, 1 / length, dtype=torch.float32))[0]
        loss.backward()
        return loss.item(), torch.cuda.max_memory_allocated()

    (loss, short), (_, long) = step(2**13), step(2**16)
    assert long - short < 2**30  # at 65,536 tokens, all logits take 16 GiB and one head's scores 8
    assert loss == pytest.approx(step(2**13, fused_loss=False, attention_backend="plain")[0], abs=1e-3)
