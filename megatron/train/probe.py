"""A cut-down model with random weights, on which a fast path is compared with its reference implementation."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.config.experts import expert_layers
from megatron.config.model import ModelConfig
from megatron.config.parallel import ZeroConfig
from megatron.engine.engine import DTYPES
from megatron.kernels.linear import attach_gradient_sum, gradient_sum
from megatron.model import LanguageModel
from megatron.model.load_balancing import LoadBalancer
from megatron.model.moe import Routing
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import derive_seed

Results = dict[str, Tensor]
"""The final hidden states, the losses, and each parameter's gradient."""

# These mixers normalise each head's output. With weights of the usual size, the few tokens whose output is near zero
# would decide every gradient, and rounding would decide those tokens. Smaller ones leave the norm to its epsilon.
_BEFORE_HEAD_NORM = {"rwkv": ("receptance", "key", "value"), "gated_delta_net": ("qkv",)}
_FEWEST_FOR_BIAS = 4096  # elements. In fewer, rounding errors do not cancel


@dataclass
class Probe:
    model: ModelConfig
    samples: int
    length: int
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    has_documents: bool
    zero: ZeroConfig
    """It decides how the engine hands weights to a block and takes their gradients, and so the compiled graph."""
    z_loss: float

    def run(self, compute: ComputeConfig) -> Results:
        """One forward and one backward pass. Every call sees the same weights, tokens and dropout."""
        if not self.model.num_layers:
            # The head's probe has few tokens, which must still make more than one chunk of the fused loss.
            chunk_tokens = -(-self.length * 5 // 8)  # 5/8 of them, rounded up
            compute = compute.model_copy(update={"loss_chunk_tokens": chunk_tokens})
        model = LanguageModel(self.model, compute, self.mesh)
        model.materialize(lambda name, _: self._weights[name], self.device, DTYPES[compute.precision])
        specs = model.trainable_specs()
        parameters = {name: value for name, value in model.canonical_parameters().items() if name in specs}
        # As in training, a matmul may accumulate a weight's gradient straight into an fp32 buffer.
        for name, parameter in parameters.items():
            if self.zero.is_lean and self.zero.keeps_whole_gradients(specs[name].replicas(self.mesh).size):
                attach_gradient_sum(parameter, torch.zeros_like(parameter, dtype=torch.float32))
        if compute.compile:
            model.compile_blocks()

        casting = model.casting_once() if self.zero.stage < 3 else nullcontext()
        rng_devices = [self.device] if self.device.type == "cuda" else []
        with casting, torch.random.fork_rng(devices=rng_devices):
            torch.manual_seed(0)
            # Each [batch, seq].
            tokens, labels = torch.randint(self.model.vocab_rows, (2, self.samples, self.length)).to(self.device)
            # Small enough that no sum overflows in fp16, and large enough that no token's gradient underflows.
            loss_weights = torch.rand(tokens.shape).to(self.device) * tokens.numel() ** -0.25
            hidden = model.hidden_states(tokens, *self._documents(), routing=self._routing(model, loss_weights))
            objective, losses = model.loss(hidden, labels, loss_weights, self.z_loss, final=self.zero.is_lean)
            objective.backward()
        gradients = {f"the gradient of {name}": _whole_gradient(value) for name, value in parameters.items()}
        return {"the output": hidden.detach(), "the loss": losses, **gradients}

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """This rank's shards, scaled so that every part of a block affects the result, unlike a run's own init."""
        weights = {}
        model = LanguageModel(self.model, mesh=self.mesh)
        damped_prefixes = tuple(
            f"blocks.{number}.attention.{matrix}."
            for number, layer in enumerate(self.model.layers)
            for matrix in _BEFORE_HEAD_NORM.get(layer.mixer, ())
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
        """MoE routing with fixed top-k choices. Rounding would flip a few, and change those tokens wholly."""
        if not expert_layers(self.model):
            return None
        balancer = LoadBalancer(model, self.device)
        balancer.start_step([loss_weights], factor=1.0)
        # [batch, seq, experts]: so large that it decides the choices, whatever the router's scores are.
        nudge = torch.rand(*loss_weights.shape, self.model.moe_num_experts) * 1e12
        nudge[..., 0] = -1e12  # an expert without tokens is an edge case for a grouped matmul
        return balancer.routing(loss_weights, self.mesh.context.shard(nudge, 1).contiguous().to(self.device))

    def _documents(self) -> tuple[Tensor | None, Tensor | None]:
        """Positions and segment ids: each sample holds a short document and a long one, cut at a place of its own."""
        if not self.has_documents:
            return None, None
        index = torch.arange(self.length, device=self.device)  # [seq]
        cuts = self.length // 3 // torch.arange(1, self.samples + 1, device=self.device).unsqueeze(1)  # [batch, 1]
        positions = torch.where(index < cuts, index, index - cuts)  # [batch, seq]
        segment_ids = (index >= cuts).int()
        return positions, segment_ids


def largest_difference(results: Results, expected: Results) -> tuple[float, str]:
    """The largest relative RMS error of any tensor, and that tensor's name. A NaN counts as infinite."""
    # Scalars are left out. One such as ScaleNorm's weight can have a gradient that cancels to almost nothing by chance.
    names = [name for name, value in expected.items() if value.numel() > 1]
    expected_rms = torch.stack([_root_mean_square(expected[name]) for name in names])
    error_rms = torch.stack([_root_mean_square(results[name].float() - expected[name]) for name in names])
    # Some gradients are zero but for rounding, so the denominator has a floor.
    floor = expected_rms.median() / 4
    relative_errors = (error_rms / expected_rms.maximum(floor)).nan_to_num(math.inf, math.inf)
    return max(zip(relative_errors.tolist(), names, strict=True))


def largest_bias(results: Results, expected: Results) -> tuple[float, str]:
    """The largest error of scale, |<result - expected, expected>| / <expected, expected>, and that tensor's name.

    Rounding errors point in all directions and cancel in this projection, so it shows a fault that they would hide.
    """
    expected_rms = {name: _root_mean_square(value) for name, value in expected.items()}
    floor = torch.stack(list(expected_rms.values())).median() / 4
    biases = [(0.0, "")]
    for name, value in expected.items():
        if value.numel() >= _FEWEST_FOR_BIAS and expected_rms[name] > floor:
            reference = value.float()
            projection = ((results[name].float() - reference) * reference).mean() / expected_rms[name].square()
            biases.append((projection.abs().item(), name))
    return max(biases)


def _root_mean_square(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float32) / math.sqrt(values.numel())


def _whole_gradient(parameter: Tensor) -> Tensor:
    """The sum of the two places where a gradient can land: the fp32 accumulation buffer, and `.grad`."""
    accumulated = gradient_sum(parameter)
    if accumulated is None:
        if parameter.grad is None:
            return torch.zeros_like(parameter)
        return parameter.grad
    if parameter.grad is not None:
        accumulated.add_(parameter.grad)
    return accumulated
