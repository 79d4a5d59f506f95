"""The start-up check: each fast path must match its plain twin, on this device and layout, or no rank uses it.

It starts with everything plain and turns the paths on one at a time, so a fault is laid to the path that has it.
"""

import math
import re
import textwrap
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from megatron.config.compute import ComputeConfig
from megatron.config.experts import expert_layers
from megatron.config.feasibility import FP8_ALIGNMENT
from megatron.config.preferences import PAIRWISE
from megatron.config.recurrent import RECURRENT_MIXERS
from megatron.config.root import RunConfig
from megatron.engine.engine import DTYPES
from megatron.kernels.grouped import X86_FEWEST_ROWS
from megatron.messages import exhausted_memory, tell
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Axis, Mesh
from megatron.train.attention_choice import attention_backends
from megatron.train.probe import Probe, Results, largest_bias, largest_difference

# The largest error that rounding explains, as a share of a tensor's size. docs/doctor.md states the same.
TOLERANCES = {"fp32": 2e-3, "tf32": 2e-2, "fp16": 2e-2, "bfloat16": 5e-2, "fp8": 0.3}
FP8_RELU_TOLERANCE = 0.4
FP8_BIAS_TOLERANCE = 7e-2
# The plain twins hold a square of scores, and all logits. Both lengths exceed a tile of `tiled` attention.
BLOCK_TOKENS = {"cuda": 2048, "cpu": 640}
HEAD_TOKENS, SMALL_VOCABULARY = 128, 256
_PATIENCE_SECONDS = 120
PLAIN = {
    "attention_backend": "plain",
    "chunked_recurrence": False,
    "fused_loss": False,
    "fast_products": False,
    "grouped_products": False,
    "fused_kernels": False,
    "fp8": False,
    "compile": False,
}
NAMES = {
    "chunked_recurrence": "recurrence in chunks",
    "fused_loss": "fused head and loss",
    "fast_products": "fast products",
    "grouped_products": "grouped products",
    "fused_kernels": "Triton kernels",
    "fp8": "FP8 products",
    "compile": "compiled blocks",
}


@dataclass(frozen=True)
class Finding:
    """The same on all ranks."""

    path: str
    setting: str
    """The key and value that leave this path out."""
    difference: float
    """From the plain twin, on the rank where it is largest. Infinite if the path did not run."""
    problem: str | None

    @property
    def remedy(self) -> str:
        lacks_compiler = re.search(r"C(\+\+)? compiler|Python\.h", self.problem or "")
        cure = "Installing gcc, g++ and Python's headers" if lacks_compiler else "Another release of torch"
        return f"{cure} may mend that, and `{self.setting}` skips the attempt."


def verify_fast_paths(
    config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device
) -> tuple[ComputeConfig, list[Finding]]:
    """`config.compute` with only the paths that passed, and what each showed. Every rank must call this."""
    wanted, backends = config.compute, attention_backends(config, device)
    if wanted.compile:
        torch.compiler.reset()  # the graphs of this process's earlier runs would count against torch's limit
    if not wanted.verify_fast_paths:
        return wanted.model_copy(update={"attention_backend": backends[0]}), []
    ladder = _Ladder(config, micro_batch, mesh, ranks, device)
    for backend, following in pairwise(backends):
        if ladder.climb("attention_backend", backend, following):
            break
    in_use = {
        "chunked_recurrence": any(layer.mixer in RECURRENT_MIXERS for layer in config.model.layers),
        "grouped_products": bool(expert_layers(config.model)),
    }
    for key in NAMES:
        if getattr(wanted, key) and in_use.get(key, True):
            ladder.climb(key, True, False)
    compute, findings = ladder.compute, ladder.findings
    del ladder
    if device.type == "cuda":  # the probes' memory is no part of the run's
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return compute, findings


class _Ladder:
    def __init__(self, config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device) -> None:
        self.compute, self.ranks = config.compute.model_copy(update=PLAIN), ranks
        self.findings: list[Finding] = []
        self._whole, self._block, self._head = _probes(config, micro_batch, mesh, device)
        self._expected: dict[int, Results] = {}

    def climb(self, key: str, value: Any, otherwise: Any) -> bool:
        """Turn a path on if it passes on every rank."""
        candidate = self.compute.model_copy(update={key: value})
        difference, problem = math.inf, self._agreed(partial(self._try_alone, key, candidate))[1]
        if problem is None and key == "compile" and candidate.fp8:
            difference, problem = self._compile_without_fp8(candidate)
        if problem is None:
            # The twins run outside the attempt: what fails in them is no fast path's fault.
            twins = [(probe, self._twin(probe)) for probe in self._probes_of(key)]
            difference, problem = self._agreed(partial(self._compare, twins, candidate))
        setting = f"{key}: {str(otherwise).lower()}"
        self.findings.append(Finding(NAMES.get(key, f"{value} attention"), setting, difference, problem))
        if problem is None:
            self.compute = candidate
        return problem is None

    def _compile_without_fp8(self, candidate: ComputeConfig) -> tuple[float, str | None]:
        """Holds the compiler to the bound of 16 bits, which it cannot meet under FP8.

        A fused kernel changes a tensor's last bits, hence its FP8 scale, hence how each of its values is rounded.
        """
        self._expected.clear()
        twin = self._whole.run(self.compute.model_copy(update={"fp8": False}))
        unquantised = candidate.model_copy(update={"fp8": False})
        outcome = self._agreed(partial(self._compare, [(self._whole, twin)], unquantised))
        torch.compiler.reset()  # training has no use for these graphs, which count against torch's limit
        return outcome

    def _probes_of(self, key: str) -> list[Probe]:
        both = [self._block, self._head]
        chosen = {"compile": [self._whole], "fused_loss": [self._head], "fast_products": both, "fused_kernels": both}
        return chosen.get(key, [self._block])

    def _twin(self, probe: Probe) -> Results:
        if probe is self._whole:
            # Plain attention would not fit at the real size. Eager blocks, whose kernels have passed, are the twin.
            self._expected.clear()
            return probe.run(self.compute)
        if id(probe) not in self._expected:
            self._expected[id(probe)] = probe.run(self.compute.model_copy(update=PLAIN))
        return self._expected[id(probe)]

    def _compare(self, twins: Sequence[tuple[Probe, Results]], candidate: ComputeConfig) -> tuple[float, str | None]:
        differences, biases = [], [(0.0, "")]
        for probe, expected in twins:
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

    def _try_alone(self, key: str, candidate: ComputeConfig) -> tuple[float, None]:
        """A rank that cannot run a path at all must say so before the others wait for it in a collective."""
        block, device = self._block, self._block.device
        shared = block.mesh.tensor.size * block.mesh.context.size * block.mesh.expert.size > 1
        dropout = self._whole.model.attention_dropout if key == "attention_backend" else 0.0
        if shared and key == "compile":
            torch.compile(lambda values: 2 * values + 1, dynamic=False)(torch.zeros(64, device=device))
        elif shared or dropout:  # the kernels' own dropout cannot be compared, but it must run
            width = block.model.qk_head_dim
            sizes = {"hidden_size": 64, "ffn_hidden_size": 64, "num_attention_heads": 1, "num_kv_heads": 1}
            others = {"moe_ffn_hidden_size": 64, "dim_att": None, "head_size": None, "attention_dropout": dropout}
            model = block.model.model_copy(update={**sizes, **others, "head_dim": width})
            replace(block, model=model, mesh=Mesh.single()).run(candidate)
        return 0.0, None

    def _agreed(self, attempt: Callable[[], tuple[float, str | None]]) -> tuple[float, str | None]:
        """The worst rank's difference and problem."""
        try:
            outcome = attempt()
        except Exception as error:
            if exhausted_memory(error):
                raise
            cause = getattr(error, "inner_exception", error)  # torch's compiler wraps the one that says why
            text = textwrap.shorten(str(cause).strip().split("\n\n")[0], 400).rstrip(".")
            outcome = math.inf, f"failed with {type(cause).__name__}: {text}"
        # A path that fails between two collectives, on some ranks only, leaves the others waiting in the second.
        text = f"rank {self.ranks.rank}: a fast path {outcome[1]}. The other ranks seem to be waiting for this one."
        reminder = threading.Timer(_PATIENCE_SECONDS, tell, [text])
        if outcome[1]:
            reminder.start()
        try:
            outcomes = self.ranks.gather(outcome)
        finally:
            reminder.cancel()
        rank = max(range(len(outcomes)), key=lambda rank: (outcomes[rank][1] is not None, outcomes[rank][0]))
        difference, problem = outcomes[rank]
        return difference, problem and f"on rank {rank} " * (len(outcomes) > 1) + problem


def _probes(config: RunConfig, micro_batch: int, mesh: Mesh, device: torch.device) -> tuple[Probe, Probe, Probe]:
    """A block of each kind at a real micro-batch's size, the same at one that suits the plain twins, and the head."""
    # Patterns count the layers of the whole model, and might leave a probe nothing to train.
    tuning: dict[str, object] = {"freeze": (), "unfreeze": ("embed",), "lora_dropout": 0.0, "reward_head": False}
    if config.model.trainable_token_ids:  # the run's own may lie beyond a probe's vocabulary
        tuning["trainable_token_ids"] = (1, 2)
    model, length = config.model.model_copy(update=tuning), config.data.seq_length or 0
    whole = Probe(
        model=model.one_block_of_each_kind().model_copy(update={"padded_vocab_size": SMALL_VOCABULARY}),
        samples=micro_batch * (2 if config.optimizer.train_impl in PAIRWISE else 1),
        length=length,
        mesh=replace(mesh, pipe=Axis(), ends=Axis()),
        device=device,
        dtype=DTYPES[config.compute.precision],
        has_documents=config.data.document_masking,
        zero=config.parallel.zero_optimization,
        z_loss=config.optimizer.z_loss,
    )
    unit = FP8_ALIGNMENT * mesh.tensor.size * mesh.context.size
    short, shortest = (
        min(length, max(tokens // unit, 1) * unit) for tokens in (BLOCK_TOKENS[device.type], HEAD_TOKENS)
    )
    window = model.sliding_window_width
    small = {
        "attention_dropout": 0.0,
        "sliding_window_width": max(window * short // length, 2) if window and window < length else None,
    }
    samples = 1 + (short < 512)
    if device.type == "cpu" and expert_layers(model):  # enough for the kernel that training will use
        tokens = X86_FEWEST_ROWS * model.moe_num_experts * mesh.context.size / model.moe_top_k
        samples = max(samples, math.ceil(min(tokens, whole.samples * length) / short))
    block = replace(whole, model=whole.model.model_copy(update=small), samples=samples, length=short)
    head = replace(whole, model=model.model_copy(update={"num_layers": 0}), samples=1, length=shortest)
    return whole, block, head


def _tolerance(compute: ComputeConfig, activation: str) -> float:
    usual = TOLERANCES["fp8" if compute.fp8 else "tf32" if compute.tf32 else compute.precision]
    if activation not in ("relu", "reglu"):
        return usual
    # Rounding moves a few values across ReLU's corner, and each of those changes its gradient wholly.
    return FP8_RELU_TOLERANCE if compute.fp8 else math.sqrt(usual)
