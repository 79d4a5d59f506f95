"""`deepy check`: validate configs and print what they resolve to. It needs no GPU and starts nothing."""

import argparse
import json
import math
import textwrap
from typing import Any

from megatron.config.architecture import expert_layers, expert_width
from megatron.config.limits import MAX_RANKS
from megatron.config.loading import format_overrides
from megatron.config.reference import key_reference
from megatron.config.schema.layers import MLP
from megatron.config.schema.run import SECTIONS, RunConfig
from megatron.messages import UserError, notice, say
from megatron.paths import preset_names
from megatron.plan.memory import USABLE_SHARE
from megatron.plan.summary import check
from megatron.run.arguments import Parser, add_config_arguments, settings_from


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    if args.presets:
        say("\n".join(preset_names()))
        return 0
    if args.keys:
        say(key_reference(introduced=False))
        return 0
    if not args.configs and not args.overrides:
        raise UserError("name a config file or a preset. `deepy check --presets` lists the presets.")
    config, found, notes = checked = check(settings_from(args), args.world_size, args.gpu_memory)
    if args.json:
        say(json.dumps(checked.as_json(), indent=2))
    else:
        answer = [*_summary(config, found), *_verdict(found, args.gpu_memory)]
        say("\n".join([*answer, "", "Settings, defaults included:", *_settings(config)]))
        for note in notes:
            notice(note)
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy check",
        description="Validate a config, and print the run's size, batch, length, memory and settings.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--world-size",
        type=_ranks,
        metavar="N",
        help="plan for N ranks in total (default: the number that the config gives, or else the fewest it needs)",
    )
    parser.add_argument(
        "--gpu-memory",
        type=_gib,
        metavar="GB",
        help="report whether the run fits on GPUs with this many GiB, and propose a layout if it does not",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--presets", action="store_true", help="list the shipped presets")
    parser.add_argument("--keys", action="store_true", help="list every config key, with its default and meaning")
    return parser


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_RANKS}")
    return int(text)


def _gib(text: str) -> float:
    try:
        size = float(text.lower().rstrip("gib "))
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80")
    return size


def _settings(config: RunConfig) -> list[str]:
    """Each section on a few lines, defaults included."""
    flat, lines = config.to_flat(), []
    for name, section in SECTIONS.items():
        pairs = [f"{key}={_compact(flat[key])}" for key in section.model_fields if flat[key] is not None]
        lines += _wrapped(name, " ".join(pairs))
    return lines


def _compact(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + " ".join(f"{key}={_compact(item)}" for key, item in value.items() if item is not None) + "}"
    if isinstance(value, list) and len(value) > 12:
        return f"[{_compact(value[0])} and {len(value) - 1} more]"
    plain = isinstance(value, str) and value.isprintable() and value and " " not in value
    return value if plain else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _wrapped(label: str, text: str) -> list[str]:
    first, rest = f"{label:<12}", " " * 12
    return textwrap.TextWrapper(120, first, rest, break_long_words=False, break_on_hyphens=False).wrap(text)


def _summary(config: RunConfig, found: dict[str, Any]) -> list[str]:
    parallel, batch, length = config.parallel, found["batch"], config.data.seq_length
    has_mlp = any(layer.feed_forward == MLP for layer in config.model.layers)
    lines = [
        f"parameters  {found['parameters']:,} ({found['non_embedding_parameters']:,} outside embeddings and head); "
        f"{found['vocabulary_rows']:,} vocabulary rows" + f"; MLP width {found['mlp_width']:,}" * has_mlp,
        f"ranks       {found['world_size']} = {found['world_size'] // parallel.ranks_per_replica} data x "
        f"{parallel.model_parallel_size} tensor x {parallel.stages} pipeline x {parallel.context_parallel_size} "
        f"context; ZeRO-{parallel.zero_optimization.effective_stage}",
    ]
    if found["trained_parameters"]:
        lines.append(f"trained     {found['trained_parameters']:,} parameters")
    if layers := expert_layers(model := config.model):
        lines.append(
            f"experts     {model.moe_top_k} of {model.moe_num_experts}, {expert_width(model):,} wide, in {len(layers)} "
            f"blocks; {found['active_parameters']:,} parameters are active for a token; "
            f"expert-parallel size {parallel.moe_expert_parallel_size}"
        )
    if batch:
        lines.append(
            f"batch       {batch['global_batch']} samples = {batch['micro_batch']} per micro-batch x "
            f"{batch['accumulation']} accumulation steps x {batch['data_parallel']} data ranks"
        )
    if batch and length:
        per_step, steps = batch["global_batch"] * length, found["steps"]
        lines.append(
            f"tokens      {per_step:,} per step" + (f"; {per_step * steps:,} in {steps:,} steps" if steps else "")
        )
        lines.append(f"memory      {_memory(found['memory_gib'])}")
    return lines


def _memory(gib: dict[str, float]) -> str:
    parts = " + ".join(f"{gib[name]:.1f} {name}" for name in ("weights", "gradients", "optimizer", "activations"))
    return f"about {gib['device']:.1f} GiB per GPU = {parts}; {gib['host']:.1f} GiB on the host per rank"


def _verdict(found: dict[str, Any], gpu_gib: float | None) -> list[str]:
    if gpu_gib is None:
        return []
    room = f"{gpu_gib:g} GiB, of which {USABLE_SHARE * gpu_gib:.1f} count as usable"
    if found["fits"]:
        return ["", f"It fits in {room}."]
    lines, proposal = ["", f"It does not fit in {room}."], found["proposal"]
    if proposal is None:
        return [*lines, "Nor does any layout with this batch size. Shorten `seq_length`, or use larger GPUs."]
    options = " ".join(f"--set {override}" for override in format_overrides(proposal["set"]))
    ranks = proposal["world_size"]
    where = (
        "This does" if ranks == found["world_size"] else f"Nor does any layout of these ranks. On {ranks}, this does"
    )
    return [*lines, f"{where}, with the same batch size:", f"  {options}", f"  {_memory(proposal['memory_gib'])}"]
