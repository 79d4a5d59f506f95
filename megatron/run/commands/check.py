"""`deepy check`: validate configs and print what they resolve to. It needs no GPU and starts nothing."""

import argparse
import json
import math
import textwrap
from typing import Any

from megatron.config.architecture import expert_layers, expert_width
from megatron.config.layout import MAX_RANKS
from megatron.config.loading import format_overrides
from megatron.config.reference import key_reference
from megatron.config.schema.layers import MLP
from megatron.config.schema.run import SECTIONS, RunConfig
from megatron.messages import UserError, notice, say
from megatron.paths import preset_names
from megatron.plan.memory import USABLE_SHARE
from megatron.plan.summary import check
from megatron.run.arguments import Parser, add_config_arguments, settings_from

_LABEL_WIDTH = 12
_LINE_WIDTH = 120
_MAX_LIST_ITEMS = 12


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

    result = check(settings_from(args), args.world_size, args.gpu_memory)
    if args.json:
        say(json.dumps(result.as_json(), indent=2))
        return 0
    lines = _format_summary(result.config, result.summary)
    if args.gpu_memory is not None:
        lines += ["", *_format_fit(result.summary, args.gpu_memory)]
    lines += ["", "Settings, defaults included:", *_format_settings(result.config)]
    say("\n".join(lines))
    for note in result.notes:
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
        type=_parse_world_size,
        metavar="N",
        help="plan for N ranks in total (default: the number that the config gives, or else the fewest it needs)",
    )
    parser.add_argument(
        "--gpu-memory",
        type=_parse_gib,
        metavar="GB",
        help="report whether the run fits on GPUs with this many GiB, and propose a layout if it does not",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--presets", action="store_true", help="list the shipped presets")
    parser.add_argument("--keys", action="store_true", help="list every config key, with its default and meaning")
    return parser


def _parse_world_size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_RANKS}")
    return int(text)


def _parse_gib(text: str) -> float:
    try:
        size = float(text.lower().rstrip("gib "))
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80")
    return size


def _format_summary(config: RunConfig, summary: dict[str, Any]) -> list[str]:
    """Return a labelled line each for the parameters, ranks, experts, batch, tokens and memory."""
    model = config.model
    parallel = config.parallel
    rows: dict[str, str] = {}

    rows["parameters"] = (
        f"{summary['parameters']:,} ({summary['non_embedding_parameters']:,} outside embeddings and head); "
        f"{summary['vocabulary_rows']:,} vocabulary rows"
    )
    if any(layer.feed_forward == MLP for layer in model.layers):
        rows["parameters"] += f"; MLP width {summary['mlp_width']:,}"

    world_size = summary["world_size"]
    rows["ranks"] = (
        f"{world_size} = {world_size // parallel.ranks_per_replica} data x {parallel.model_parallel_size} tensor x "
        f"{parallel.stages} pipeline x {parallel.context_parallel_size} context; "
        f"ZeRO-{parallel.zero_optimization.effective_stage}"
    )
    if summary["trained_parameters"]:
        rows["trained"] = f"{summary['trained_parameters']:,} parameters"

    num_moe_layers = len(expert_layers(model))
    if num_moe_layers:
        rows["experts"] = (
            f"{model.moe_top_k} of {model.moe_num_experts}, {expert_width(model):,} wide, in {num_moe_layers} blocks; "
            f"{summary['active_parameters']:,} parameters are active for a token; "
            f"expert-parallel size {parallel.moe_expert_parallel_size}"
        )

    batch = summary["batch"]
    if batch:
        rows["batch"] = (
            f"{batch['global_batch']} samples = {batch['micro_batch']} per micro-batch x "
            f"{batch['accumulation']} accumulation steps x {batch['data_parallel']} data ranks"
        )
    if batch and config.data.seq_length:
        tokens_per_step = batch["global_batch"] * config.data.seq_length
        rows["tokens"] = f"{tokens_per_step:,} per step"
        if summary["steps"]:
            rows["tokens"] += f"; {tokens_per_step * summary['steps']:,} in {summary['steps']:,} steps"
        rows["memory"] = _format_memory(summary["memory_gib"])
    return [label.ljust(_LABEL_WIDTH) + text for label, text in rows.items()]


def _format_memory(gib: dict[str, float]) -> str:
    parts = " + ".join(f"{gib[name]:.1f} {name}" for name in ("weights", "gradients", "optimizer", "activations"))
    return f"about {gib['device']:.1f} GiB per GPU = {parts}; {gib['host']:.1f} GiB on the host per rank"


def _format_fit(summary: dict[str, Any], gpu_gib: float) -> list[str]:
    """Return the lines that say whether the run fits, and if not, which layout would."""
    capacity = f"{gpu_gib:g} GiB, of which {USABLE_SHARE * gpu_gib:.1f} count as usable"
    if summary["fits"]:
        return [f"It fits in {capacity}."]
    lines = [f"It does not fit in {capacity}."]
    proposal = summary["proposal"]
    if proposal is None:
        lines.append("Nor does any layout with this batch size. Shorten `seq_length`, or use larger GPUs.")
        return lines
    if proposal["world_size"] == summary["world_size"]:
        lines.append("This does, with the same batch size:")
    else:
        lines.append(
            f"Nor does any layout of these ranks. On {proposal['world_size']}, this does, with the same batch size:"
        )
    options = " ".join(f"--set {override}" for override in format_overrides(proposal["set"]))
    return [*lines, f"  {options}", f"  {_format_memory(proposal['memory_gib'])}"]


def _format_settings(config: RunConfig) -> list[str]:
    """Return each section's keys as a wrapped paragraph of `key=value`, defaults included."""
    values = config.to_flat()
    lines = []
    for name, section in SECTIONS.items():
        lines += textwrap.wrap(
            _format_pairs({key: values[key] for key in section.model_fields}),
            width=_LINE_WIDTH,
            initial_indent=name.ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def _format_pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_format_value(value)}" for key, value in values.items() if value is not None)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + _format_pairs(value) + "}"
    if isinstance(value, list) and len(value) > _MAX_LIST_ITEMS:
        return f"[{_format_value(value[0])} and {len(value) - 1} more]"
    if isinstance(value, str) and value and value.isprintable() and " " not in value:
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
