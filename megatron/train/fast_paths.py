"""The start-up check: a fast path is used only if it matches its reference implementation on this device and layout.

The check starts with every fast path off and turns them on one at a time, so a fault is blamed on the path that has it.
Each is tried on a `Probe`, a cut-down model with random weights, whose outputs, losses and gradients are compared with
the reference's. A path that fails on one rank stays off on all.
"""

import math
import re
import textwrap
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from megatron.config.architecture import expert_layers
from megatron.config.layout import FP8_ALIGNMENT
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.layers import ATTENTION, RECURRENT_MIXERS
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.engine.sharding import build_sharding
from megatron.kernels.attention import choose_backend, usable_backends
from megatron.kernels.device import DTYPES
from megatron.kernels.linear import attach_gradient_sum, gradient_sum
from megatron.messages import exhausted_memory, tell
from megatron.model import LanguageModel
from megatron.model.load_balancing import LoadBalancer
from megatron.model.moe import Routing
from megatron.parallel.mesh import Axis, HostGroup, Mesh
from megatron.parallel.randomness import derive_seed

# The largest relative RMS error that rounding explains. docs/doctor.md states the same.
TOLERANCES = {"fp32": 2e-3, "tf32": 2e-2, "fp16": 2e-2, "bfloat16": 5e-2, "fp8": 0.3}
FP8_RELU_TOLERANCE = 0.4
FP8_BIAS_TOLERANCE = 7e-2
_MIN_ELEMENTS_FOR_BIAS = 4096  # in a smaller tensor, rounding errors do not cancel

# Probes are short, since the references materialise the [seq, seq] attention scores and all logits.
# Both of a block's lengths exceed a tile of `tiled` attention.
BLOCK_TOKENS = {"cuda": 2048, "cpu": 640}
HEAD_TOKENS = 128
SMALL_VOCABULARY = 256
# These mixers normalise each head's output. With weights of the usual size, the few tokens whose output is near zero
# would decide every gradient, and rounding would decide those tokens. With smaller ones, the norm's epsilon dominates.
_MATRICES_BEFORE_HEAD_NORM = {"rwkv": ("receptance", "key", "value"), "gated_delta_net": ("qkv",)}

# How long a rank on which a path failed waits for the others before it says so.
_HANG_WARNING_SECONDS = 120

# The settings that choose every reference implementation.
REFERENCE_SETTINGS = {
    "attention_backend": "plain",
    "chunked_recurrence": False,
    "fused_loss": False,
    "fast_products": False,
    "grouped_products": False,
    "fused_kernels": False,
    "fp8": False,
    "compile": False,
}
# What messages call the paths that are either on or off, in the order in which they are tried.
PATH_NAMES = {
    "chunked_recurrence": "recurrence in chunks",
    "fused_loss": "fused head and loss",
    "fast_products": "fast matmuls",
    "grouped_products": "grouped matmuls",
    "fused_kernels": "Triton kernels",
    "fp8": "FP8 matmuls",
    "compile": "compiled blocks",
}

Results = dict[str, Tensor]
"""A probe's final hidden states, its losses, and each parameter's gradient."""
Outcome = tuple[float, str | None]
"""An attempt's largest relative error, and what went wrong, or None if it passed."""


@dataclass(frozen=True)
class Finding:
    """The result of checking one fast path. It is the same on all ranks."""

    path: str
    setting: str
    """The key and value that leave this path out."""
    difference: float
    """The relative error against the reference, on the rank where it is largest. Infinite if the path did not run."""
    problem: str | None

    @property
    def advice(self) -> str:
        """A sentence of advice for a path that failed."""
        lacks_compiler = re.search(r"C(\+\+)? compiler|Python\.h", self.problem or "")
        action = "Another release of torch"
        if lacks_compiler:
            action = "Installing gcc, g++ and Python's headers"
        return f"{action} may fix that, and `{self.setting}` skips the attempt."


def verify_fast_paths(
    config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device
) -> tuple[ComputeConfig, list[Finding]]:
    """Return `config.compute` with only the fast paths that passed, and a finding for each. Every rank calls this."""
    requested = config.compute
    backends = attention_backends(config, device)
    if requested.compile:
        torch.compiler.reset()  # the graphs of this process's earlier runs would count against the recompile limit
    if not requested.verify_fast_paths:
        return requested.model_copy(update={"attention_backend": backends[0]}), []

    checker = _FastPathChecker(config, micro_batch, mesh, ranks, device)
    # Take the first attention kernel that passes. The last is `plain`, which is the reference and needs no check.
    for backend, fallback in pairwise(backends):
        if checker.try_enable("attention_backend", backend, fallback):
            break
    # These two paths apply only to a model that has the layers for them.
    in_use = {
        "chunked_recurrence": any(layer.mixer in RECURRENT_MIXERS for layer in config.model.layers),
        "grouped_products": bool(expert_layers(config.model)),
    }
    for key in PATH_NAMES:
        if getattr(requested, key) and in_use.get(key, True):
            checker.try_enable(key, True, False)

    compute = checker.compute
    findings = checker.findings
    del checker
    if device.type == "cuda":  # the probes' memory is no part of the run's
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return compute, findings


def attention_backends(config: RunConfig, device: torch.device) -> list[str]:
    """Return the attention kernel that this run asks for, then its fallbacks, which end with `plain`."""
    model = config.model
    length = config.data.seq_length or 0
    if not any(layer.mixer == ATTENTION for layer in model.layers):
        return ["plain"]
    has_sliding_window = any(layer.window and layer.window < length for layer in model.layers)
    masked = config.data.document_masking or model.alters_scores or has_sliding_window
    learned_bias = model.pos_emb == "rpe"  # T5's relative position bias
    needs = (device, DTYPES[config.compute.precision], model.qk_head_dim, masked, model.attention_dropout)
    first = choose_backend(config.compute.attention_backend, *needs, learned_bias=learned_bias)
    fallbacks = [name for name in usable_backends(*needs, learned_bias) if name != first]
    if first == "plain":
        return [first]
    return [first, *fallbacks]


@dataclass
class Probe:
    """A cut-down model with random weights and inputs, which can be run under different compute settings."""

    model: ModelConfig
    samples: int
    length: int
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    has_documents: bool
    parallel: ParallelConfig
    """It decides how the engine hands weights to a block and takes their gradients, and so the compiled graph."""
    z_loss: float

    def run(self, compute: ComputeConfig) -> Results:
        """Run one forward and one backward pass. Every call sees the same weights, tokens and dropout masks."""
        if not self.model.num_layers:
            # The head's probe has few tokens, which must still make more than one chunk of the fused loss.
            chunk_tokens = -(-self.length * 5 // 8)  # 5/8 of them, rounded up
            compute = compute.model_copy(update={"loss_chunk_tokens": chunk_tokens})
        model = LanguageModel(self.model, compute, self.mesh)
        model.materialize(lambda name, _: self._weights[name], self.device, DTYPES[compute.precision])
        specs = model.trainable_specs()
        sharding = build_sharding(model, self.parallel)
        parameters = {name: value for name, value in model.canonical_parameters().items() if name in specs}
        # As in training, a matmul may accumulate a weight's gradient straight into an fp32 buffer.
        for name, parameter in parameters.items():
            if sharding.fuses_gradient_accumulation(specs[name]):
                attach_gradient_sum(parameter, torch.zeros_like(parameter, dtype=torch.float32))
        if compute.compile:
            model.compile_blocks()

        rng_devices = [self.device] if self.device.type == "cuda" else []
        with sharding.cache_weight_casts(), torch.random.fork_rng(devices=rng_devices):
            torch.manual_seed(0)
            # Each [batch, seq].
            tokens, labels = torch.randint(self.model.vocab_rows, (2, self.samples, self.length)).to(self.device)
            # Small enough that no sum overflows in fp16, and large enough that no token's gradient underflows.
            loss_weights = torch.rand(tokens.shape).to(self.device) * tokens.numel() ** -0.25
            hidden = model.hidden_states(tokens, *self._documents(), routing=self._routing(model, loss_weights))
            objective, losses = model.loss(hidden, labels, loss_weights, self.z_loss, final=sharding.loss_is_final)
            objective.backward()
        gradients = {f"the gradient of {name}": _total_gradient(value) for name, value in parameters.items()}
        return {"the output": hidden.detach(), "the loss": losses, **gradients}

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """This rank's weight shards. Unlike a run's own init, they are scaled so that every part affects the result."""
        weights = {}
        model = LanguageModel(self.model, mesh=self.mesh)
        damped_prefixes = tuple(
            f"blocks.{number}.attention.{matrix}."
            for number, layer in enumerate(self.model.layers)
            for matrix in _MATRICES_BEFORE_HEAD_NORM.get(layer.mixer, ())
        )
        for name, spec in model.shard_specs().items():
            # At init, LoRA adapters are a no-op, and Mamba's time steps are too short for its scan to matter.
            is_adapter = ".adapter." in name
            is_inert_at_init = is_adapter or name.endswith("dt_proj.bias")
            special_init = None
            if not is_inert_at_init:
                special_init = model.own_initial_value(name, seed=0)
            if special_init is not None:  # other values may make no sense for such a parameter
                weights[name] = spec.slice(special_init).to(self.device, self.dtype)
                continue
            generator = torch.Generator(self.device).manual_seed(derive_seed(name, spec.start))
            values = torch.empty(spec.local_shape, device=self.device).uniform_(-1, 1, generator=generator)
            bound = 0.2
            if len(spec.shape) > 1:
                fan_in = spec.shape[-1] if spec.is_stack else spec.shape[1]
                bound = math.sqrt(3 / fan_in)  # a variance of 1 / fan_in
            if is_adapter and name.endswith("_b"):  # LoRA's B matrix
                bound /= 4 * self.model.lora_scale
            if name.startswith(damped_prefixes) and not name.endswith("_a"):
                bound /= 16
            mean = 1 if spec.role == "gain" else 0  # norm weights lie around 1
            weights[name] = values.mul_(bound).add_(mean).to(self.dtype)
        return weights

    def _routing(self, model: LanguageModel, loss_weights: Tensor) -> dict[int, Routing] | None:
        """Return MoE routing with fixed top-k choices. Rounding would flip a few, and wholly change those tokens."""
        if not expert_layers(self.model):
            return None
        balancer = LoadBalancer(model, self.device)
        balancer.start_step([loss_weights], factor=1.0)
        # [batch, seq, experts]: so large that it decides the choices, whatever the router's scores are.
        score_offset = torch.rand(*loss_weights.shape, self.model.moe_num_experts) * 1e12
        score_offset[..., 0] = -1e12  # an expert without tokens is an edge case for a grouped matmul
        return balancer.routing(loss_weights, self.mesh.context.shard(score_offset, 1).contiguous().to(self.device))

    def _documents(self) -> tuple[Tensor | None, Tensor | None]:
        """Return positions and segment ids for a short and a long document, which meet at another place in each row."""
        if not self.has_documents:
            return None, None
        index = torch.arange(self.length, device=self.device)  # [seq]
        cuts = self.length // 3 // torch.arange(1, self.samples + 1, device=self.device).unsqueeze(1)  # [batch, 1]
        positions = torch.where(index < cuts, index, index - cuts)  # [batch, seq]
        segment_ids = (index >= cuts).int()
        return positions, segment_ids


class _FastPathChecker:
    """Turns fast paths on one at a time. `compute` has those that have passed so far."""

    def __init__(self, config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device) -> None:
        self.compute = config.compute.model_copy(update=REFERENCE_SETTINGS)
        self.ranks = ranks
        self.findings: list[Finding] = []
        self._full_size, self._block, self._head = _build_probes(config, micro_batch, mesh, device)
        self._reference_cache: dict[int, Results] = {}  # by the probe's id()

    def try_enable(self, key: str, value: Any, fallback: Any) -> bool:
        """Turn a path on if it passes on every rank. `fallback` is the value of `key` that leaves it out."""
        candidate = self.compute.model_copy(update={key: value})
        difference = math.inf
        _, problem = self._worst_outcome(partial(self._smoke_test, key, candidate))
        if problem is None and key == "compile" and candidate.fp8:
            difference, problem = self._compile_without_fp8(candidate)
        if problem is None:
            # The references run outside the attempt: what fails in them is no fast path's fault.
            references = [(probe, self._reference(probe)) for probe in self._probes_for(key)]
            difference, problem = self._worst_outcome(partial(self._compare, references, candidate))
        setting = f"{key}: {str(fallback).lower()}"
        self.findings.append(Finding(PATH_NAMES.get(key, f"{value} attention"), setting, difference, problem))
        if problem is None:
            self.compute = candidate
        return problem is None

    def _compile_without_fp8(self, candidate: ComputeConfig) -> Outcome:
        """Check torch.compile with FP8 off, since it could not meet the 16-bit tolerance with FP8 on.

        A fused kernel changes a tensor's last bits, hence its FP8 scale, hence how each of its values is rounded.
        """
        self._reference_cache.clear()
        expected = self._full_size.run(self.compute.model_copy(update={"fp8": False}))
        unquantised = candidate.model_copy(update={"fp8": False})
        outcome = self._worst_outcome(partial(self._compare, [(self._full_size, expected)], unquantised))
        torch.compiler.reset()  # training has no use for these graphs, which count against the recompile limit
        return outcome

    def _probes_for(self, key: str) -> list[Probe]:
        """Return the probes that exercise the path which `key` turns on."""
        if key == "compile":
            return [self._full_size]
        if key == "fused_loss":
            return [self._head]
        if key in ("fast_products", "fused_kernels"):
            return [self._block, self._head]
        return [self._block]

    def _reference(self, probe: Probe) -> Results:
        """Return the results that a fast path must reproduce on this probe."""
        if probe is self._full_size:
            # Plain attention would not fit at the real size. The reference is eager blocks, whose kernels have passed.
            self._reference_cache.clear()
            return probe.run(self.compute)
        if id(probe) not in self._reference_cache:
            self._reference_cache[id(probe)] = probe.run(self.compute.model_copy(update=REFERENCE_SETTINGS))
        return self._reference_cache[id(probe)]

    def _compare(self, references: Sequence[tuple[Probe, Results]], candidate: ComputeConfig) -> Outcome:
        """Compare the probes' results under `candidate` with their references.

        FP8's tolerance is loose, so under FP8 the results are also checked for a wrong scale.
        """
        differences = []
        biases = [(0.0, "")]
        for probe, expected in references:
            results = probe.run(candidate)
            differences.append(largest_difference(results, expected))
            if candidate.fp8:
                biases.append(largest_bias(results, expected))
        difference, name = max(differences)
        tolerance = _tolerance(candidate, self._block.model.activation)
        if difference > tolerance:
            return difference, f"got {name} wrong by {difference:.1%}, where rounding explains {tolerance:.1%}"
        bias, name = max(biases)
        if bias > FP8_BIAS_TOLERANCE:
            return (
                difference,
                f"got the scale of {name} wrong by {bias:.1%}, where rounding explains {FP8_BIAS_TOLERANCE:.1%}",
            )
        return difference, None

    def _smoke_test(self, key: str, candidate: ComputeConfig) -> Outcome:
        """Run a path without collectives. A rank that cannot run it must say so before the others wait in one."""
        block = self._block
        has_collectives = block.mesh.tensor.size * block.mesh.context.size * block.mesh.expert.size > 1
        dropout = 0.0
        if key == "attention_backend":
            # An attention kernel's own dropout cannot be compared with the reference's, but it must run.
            dropout = self._full_size.model.attention_dropout
        if has_collectives and key == "compile":
            torch.compile(lambda values: 2 * values + 1, dynamic=False)(torch.zeros(64, device=block.device))
        elif has_collectives or dropout:
            # A tiny model with one head, of the real head dimension.
            tiny = {
                "hidden_size": 64,
                "ffn_hidden_size": 64,
                "num_attention_heads": 1,
                "num_kv_heads": 1,
                "moe_ffn_hidden_size": 64,
                "dim_att": None,
                "head_size": None,
                "attention_dropout": dropout,
                "head_dim": block.model.qk_head_dim,
            }
            replace(block, model=block.model.model_copy(update=tiny), mesh=Mesh.single()).run(candidate)
        return 0.0, None

    def _worst_outcome(self, attempt: Callable[[], Outcome]) -> Outcome:
        """Make the attempt on every rank, and return the worst rank's outcome on all."""
        try:
            outcome = attempt()
        except Exception as error:
            if exhausted_memory(error):
                raise
            cause = getattr(error, "inner_exception", error)  # torch.compile wraps the exception that says why
            text = textwrap.shorten(str(cause).strip().split("\n\n")[0], 400).rstrip(".")
            outcome = math.inf, f"failed with {type(cause).__name__}: {text}"
        # A path that fails between two collectives, on some ranks only, leaves the others waiting in the second.
        text = f"rank {self.ranks.rank}: a fast path {outcome[1]}. The other ranks seem to be waiting for this one."
        hang_warning = threading.Timer(_HANG_WARNING_SECONDS, tell, [text])
        if outcome[1]:
            hang_warning.start()
        try:
            outcomes = self.ranks.gather(outcome)
        finally:
            hang_warning.cancel()
        # Any problem is worse than none, and then the larger error is the worse.
        worst_rank = max(range(len(outcomes)), key=lambda rank: (outcomes[rank][1] is not None, outcomes[rank][0]))
        difference, problem = outcomes[worst_rank]
        if problem and len(outcomes) > 1:
            problem = f"on rank {worst_rank} {problem}"
        return difference, problem


def largest_difference(results: Results, expected: Results) -> tuple[float, str]:
    """Return the largest relative RMS error of any tensor, and that tensor's name. A NaN counts as infinite."""
    # Scalars are left out. One such as ScaleNorm's weight can have a gradient that cancels to almost nothing by chance.
    names = [name for name, value in expected.items() if value.numel() > 1]
    expected_rms = torch.stack([_root_mean_square(expected[name]) for name in names])
    error_rms = torch.stack([_root_mean_square(results[name].float() - expected[name]) for name in names])
    # Some gradients are zero but for rounding, so the denominator has a floor.
    floor = expected_rms.median() / 4
    relative_errors = (error_rms / expected_rms.maximum(floor)).nan_to_num(math.inf, math.inf)
    return max(zip(relative_errors.tolist(), names, strict=True))


def largest_bias(results: Results, expected: Results) -> tuple[float, str]:
    """Return the largest error of scale, |<result - expected, expected>| / <expected, expected>, and the tensor's name.

    Rounding errors point in all directions and cancel in this projection, so it shows a fault that they would hide.
    """
    expected_rms = {name: _root_mean_square(value) for name, value in expected.items()}
    floor = torch.stack(list(expected_rms.values())).median() / 4
    biases = [(0.0, "")]
    for name, value in expected.items():
        if value.numel() >= _MIN_ELEMENTS_FOR_BIAS and expected_rms[name] > floor:
            reference = value.float()
            projection = ((results[name].float() - reference) * reference).mean() / expected_rms[name].square()
            biases.append((projection.abs().item(), name))
    return max(biases)


def _build_probes(config: RunConfig, micro_batch: int, mesh: Mesh, device: torch.device) -> tuple[Probe, Probe, Probe]:
    """Return the three probes.

    - full size: one block of each kind at a real micro-batch's shape, for torch.compile
    - block: the same blocks on sequences that are short enough for the reference implementations
    - head: no blocks and the real vocabulary, for the output head and the loss
    """
    # Freezing patterns count the layers of the whole model, and might leave a probe nothing to train.
    tuning: dict[str, object] = {"freeze": (), "unfreeze": ("embed",), "lora_dropout": 0.0, "reward_head": False}
    if config.model.trainable_token_ids:  # the run's own may lie beyond a probe's vocabulary
        tuning["trainable_token_ids"] = (1, 2)
    model = config.model.model_copy(update=tuning)
    length = config.data.seq_length or 0
    full_size = Probe(
        model=model.one_block_of_each_kind().model_copy(update={"padded_vocab_size": SMALL_VOCABULARY}),
        samples=micro_batch * config.optimizer.objective.rows_per_sample,
        length=length,
        mesh=replace(mesh, pipe=Axis(), embedding=Axis()),
        device=device,
        dtype=DTYPES[config.compute.precision],
        has_documents=config.data.document_masking,
        parallel=config.parallel,
        z_loss=config.optimizer.z_loss,
    )

    # A rank's slice of a shortened sequence must keep FP8's alignment.
    multiple = FP8_ALIGNMENT * mesh.tensor.size * mesh.context.size
    block_length = min(length, max(BLOCK_TOKENS[device.type] // multiple, 1) * multiple)
    head_length = min(length, max(HEAD_TOKENS // multiple, 1) * multiple)

    # A sliding window shrinks with the sequence, so that it still masks something.
    window = model.sliding_window_width
    block_window = None
    if window and window < length:
        block_window = max(window * block_length // length, 2)
    samples = 2 if block_length < 512 else 1
    block_model = full_size.model.model_copy(update={"attention_dropout": 0.0, "sliding_window_width": block_window})
    block = replace(full_size, model=block_model, samples=samples, length=block_length)

    head = replace(full_size, model=model.model_copy(update={"num_layers": 0}), samples=1, length=head_length)
    return full_size, block, head


def _tolerance(compute: ComputeConfig, activation: str) -> float:
    """Return the largest relative RMS error that rounding explains under these settings."""
    if compute.fp8:
        tolerance = TOLERANCES["fp8"]
    elif compute.tf32:
        tolerance = TOLERANCES["tf32"]
    else:
        tolerance = TOLERANCES[compute.precision]
    if activation not in ("relu", "reglu"):
        return tolerance
    # Rounding moves a few pre-activations across ReLU's kink, which switches their gradients on or off.
    if compute.fp8:
        return FP8_RELU_TOLERANCE
    return math.sqrt(tolerance)


def _root_mean_square(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float32) / math.sqrt(values.numel())


def _total_gradient(parameter: Tensor) -> Tensor:
    """Return a parameter's gradient, which may be in the fp32 accumulation buffer, in `.grad`, or partly in both."""
    accumulated = gradient_sum(parameter)
    if accumulated is None:
        if parameter.grad is None:
            return torch.zeros_like(parameter)
        return parameter.grad
    if parameter.grad is not None:
        accumulated.add_(parameter.grad)
    return accumulated
