"""A cut-down model with random weights, on which two ways of computing can be compared."""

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
from megatron.model.experts.balancer import Balancer
from megatron.model.experts.router import Routing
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
        if not self.model.num_layers:  # the head alone has few tokens, which must still make more than one chunk
            compute = compute.model_copy(update={"loss_chunk_tokens": -(-self.length * 5 // 8)})
        model = LanguageModel(self.model, compute, self.mesh)
        model.materialize(lambda name, _: self._weights[name], self.device, DTYPES[compute.precision])
        specs = model.trainable_specs()
        parameters = {name: value for name, value in model.canonical_parameters().items() if name in specs}
        for name, parameter in parameters.items():
            if self.zero.is_lean and self.zero.keeps_whole_gradients(specs[name].replicas(self.mesh).size):
                attach_gradient_sum(parameter, torch.zeros_like(parameter, dtype=torch.float32))
        if compute.compile:
            model.compile_blocks()
        casting = model.casting_once() if self.zero.stage < 3 else nullcontext()
        with casting, torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            tokens, labels = torch.randint(self.model.vocab_rows, (2, self.samples, self.length)).to(self.device)
            # Small enough that no sum overflows in fp16, and large enough that no token's gradient vanishes.
            weights = torch.rand(tokens.shape).to(self.device) * tokens.numel() ** -0.25
            hidden = model.hidden_states(tokens, *self._documents(), routing=self._routing(model, weights))
            objective, losses = model.loss(hidden, labels, weights, self.z_loss, final=self.zero.is_lean)
            objective.backward()
        gradients = {f"the gradient of {name}": _whole_gradient(value) for name, value in parameters.items()}
        return {"the output": hidden.detach(), "the loss": losses, **gradients}

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """Scaled so that every part of a block matters to the result, which a run's own first weights are not."""
        weights, model = {}, LanguageModel(self.model, mesh=self.mesh)
        damped = tuple(
            f"blocks.{number}.attention.{matrix}."
            for number, layer in enumerate(self.model.layers)
            for matrix in _BEFORE_HEAD_NORM.get(layer.mixer, ())
        )
        for name, spec in model.shard_specs().items():
            # As they start, adapters do nothing, and Mamba's steps are too short for its scan to matter.
            starts_idle = ".adapter." in name or name.endswith("dt_proj.bias")
            own = None if starts_idle else model.own_initial_value(name, seed=0)
            if own is not None:  # other values may make no sense for it
                weights[name] = spec.slice(own).to(self.device, self.dtype)
                continue
            generator = torch.Generator(self.device).manual_seed(derive_seed(name, spec.start))
            values = torch.empty(spec.local_shape, device=self.device).uniform_(-1, 1, generator=generator)
            spread = math.sqrt(3 / spec.shape[-1 if spec.is_stack else 1]) if len(spec.shape) > 1 else 0.2
            spread /= 4 * self.model.lora_scale if name.endswith("_b") and ".adapter." in name else 1
            spread /= 16 if name.startswith(damped) and not name.endswith("_a") else 1
            weights[name] = values.mul_(spread).add_(spec.role == "gain").to(self.dtype)
        return weights

    def _routing(self, model: LanguageModel, loss_weights: Tensor) -> dict[int, Routing] | None:
        """With the choices fixed, since rounding would flip a few of them, and change those tokens wholly."""
        if not expert_layers(self.model):
            return None
        balancer = Balancer(model, self.device)
        balancer.start_step([loss_weights], factor=1.0)
        nudge = torch.rand(*loss_weights.shape, self.model.moe_num_experts) * 1e12
        nudge[..., 0] = -1e12  # an expert without tokens is a case of its own for a grouped product
        return balancer.routing(loss_weights, self.mesh.context.shard(nudge, 1).contiguous().to(self.device))

    def _documents(self) -> tuple[Tensor | None, Tensor | None]:
        """Positions and segment ids: each sample holds a short document and a long one, cut at a place of its own."""
        if not self.has_documents:
            return None, None
        index = torch.arange(self.length, device=self.device)
        cuts = self.length // 3 // torch.arange(1, self.samples + 1, device=self.device).unsqueeze(1)
        return torch.where(index < cuts, index, index - cuts), (index >= cuts).int()


def largest_difference(results: Results, expected: Results) -> tuple[float, str]:
    """The largest error as a share of its tensor's size, and that tensor's name. A NaN counts as infinite."""
    # A single number, such as ScaleNorm's gain, can cancel to almost nothing by chance.
    names = [name for name, value in expected.items() if value.numel() > 1]
    sizes = torch.stack([_root_mean_square(expected[name]) for name in names])
    errors = torch.stack([_root_mean_square(results[name].float() - expected[name]) for name in names])
    # Some gradients are zero but for rounding, so none is held to a size far below the usual one.
    shares = (errors / sizes.maximum(sizes.median() / 4)).nan_to_num(math.inf, math.inf)
    return max(zip(shares.tolist(), names, strict=True))


def largest_bias(results: Results, expected: Results) -> tuple[float, str]:
    """The largest share by which a tensor is too long or too short along the expected one, and that tensor's name.

    Rounding errors point in all directions and cancel in this projection, so it shows a fault that they would hide.
    """
    sizes = {name: _root_mean_square(value) for name, value in expected.items()}
    smallest = torch.stack(list(sizes.values())).median() / 4
    biases = [(0.0, "")]
    for name, value in expected.items():
        if value.numel() >= _FEWEST_FOR_BIAS and sizes[name] > smallest:
            wanted = value.float()
            along = ((results[name].float() - wanted) * wanted).mean() / sizes[name].square()
            biases.append((along.abs().item(), name))
    return max(biases)


def _root_mean_square(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dtype=torch.float32) / math.sqrt(values.numel())


def _whole_gradient(parameter: Tensor) -> Tensor:
    total = gradient_sum(parameter)
    if total is None:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return total if parameter.grad is None else total.add_(parameter.grad)
