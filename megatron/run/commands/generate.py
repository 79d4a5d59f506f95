"""`deepy generate`: sample text from a model."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from megatron.config.schema.inference import GenerationConfig
from megatron.jobs.generate import (
    Completion,
    TextGenerator,
    generate,
    generate_interactively,
    is_completions_file,
    write_completions,
)
from megatron.jobs.loading import SAMPLING_KEYS, InferenceJob, explain_out_of_memory
from megatron.jobs.output_file import OutputFile
from megatron.jobs.precompute import precompute
from megatron.jobs.prompts import (
    MAX_INPUT_SIZE,
    PROMPT_FIELDS,
    Prompt,
    needs_chat_template,
    number_prompts,
    read_prompts,
)
from megatron.messages import UserError, notice, say, tell
from megatron.paths import local_path
from megatron.progress import ProgressLine
from megatron.run.arguments import Parser
from megatron.run.model_arguments import add_model_arguments, is_spare_rank, open_job_from_args
from megatron.run.text_arguments import add_reader_arguments, read_options


def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    if is_spare_rank():
        return
    job = open_job_from_args(args)
    if job.config.generation.text_gen_type == "precompute":
        with explain_out_of_memory():
            precompute(job)
        return

    config = job.resolve_generation_config()
    prompts = _resolve_prompts(args, config)
    if prompts and not config.apply_chat_template and needs_chat_template(prompts, job.tokenizer):
        # Without the key, `system_prompt` has been reported as ignored, so it must not take effect now.
        config = config.model_copy(update={"apply_chat_template": True, "system_prompt": None})
    output = _resolve_output(args, job, writes_by_default=prompts is not None and not args.prompt)
    with explain_out_of_memory():
        if prompts is None:
            completions = generate_interactively(TextGenerator.load(job, config), _read_typed_lines())
        else:
            completions = generate(job, config, prompts)
        if args.output and prompts:
            completions = _with_progress(completions, len(prompts))
        else:
            completions = _with_printing(completions, config.apply_chat_template)
        write_completions(completions, prompts or (), output)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy generate",
        description="Generate text from a model. Config keys control sampling, as in `--set temperature=0.8`.",
    )
    add_model_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="append", metavar="TEXT", help="a prompt to complete; repeatable")
    source.add_argument(
        "--input",
        metavar="FILE",
        help="a file of prompts: records such as JSON Lines, or plain text with one prompt per line",
    )
    parser.add_argument(
        "--prompt-field",
        metavar="NAME",
        help="the field that holds each record's prompt, as text or messages (default: detected)",
    )
    parser.add_argument(
        "--output",
        type=local_path,
        metavar="FILE",
        help="write the samples to this file as JSON Lines instead of printing them",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output file if it exists")
    add_reader_arguments(parser)
    return parser


def _resolve_prompts(args: argparse.Namespace, config: GenerationConfig) -> list[Prompt] | None:
    """Return the prompts that the flags or else GPT-NeoX's keys give, or None if they will be typed."""
    kind = config.text_gen_type
    if not kind:
        kind = "input-file" if config.sample_input_file else "unconditional"
    if args.input or (kind == "input-file" and not args.prompt):
        name = args.input or config.sample_input_file
        if not name:
            raise UserError("`text_gen_type: input-file` needs `sample_input_file`, the file of prompts.")
        options = read_options(args, [args.prompt_field] if args.prompt_field else PROMPT_FIELDS)
        return read_prompts(name, args.prompt_field, options, config.prompt_end, args.skip_bad_records)
    if args.prompt_field:
        raise UserError("--prompt-field is for a file of records. Name that with --input.")
    if args.prompt:
        return number_prompts(args.prompt)
    if kind == "interactive":
        return None
    if config.num_samples > 1 and not any(getattr(config, key) for key in SAMPLING_KEYS):
        notice("at `temperature: 0` all samples are the same. Add --set temperature=1.")
    return [Prompt("", "the empty prompt")] * config.num_samples


def _resolve_output(args: argparse.Namespace, job: InferenceJob, writes_by_default: bool) -> OutputFile | None:
    """Return the file to write, or None if the samples are only printed."""
    config = job.config.generation
    path = args.output or local_path(config.sample_output_file)
    named_by = None
    if args.output:
        named_by = "--output"
    elif "sample_output_file" in job.given_keys:
        named_by = "`sample_output_file`"
    elif not writes_by_default:
        return None
    source = local_path(args.input or config.sample_input_file or "")
    is_input = path.is_file() and source.is_file() and os.path.samefile(path, source)
    if is_input and (named_by or args.overwrite):
        raise UserError(f"{named_by or 'the output'} {path} is also the file of prompts. Choose another.")

    def is_earlier_output(path: Path) -> bool:
        return not is_input and is_completions_file(path)

    return OutputFile(path, named_by, args.overwrite, is_earlier_output)


def _read_typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            tell("prompt> ", end="")
        line = sys.stdin.readline(MAX_INPUT_SIZE + 1)
        if not line:
            return
        yield line


def _with_printing(completions: Iterable[Completion], as_chat: bool) -> Iterator[Completion]:
    separator = "\n\n" if as_chat else ""
    for index, completion in enumerate(completions):
        if index > 0:
            say("-" * 40)
        say(completion.context + separator + completion.text)
        yield completion


def _with_progress(completions: Iterable[Completion], total: int) -> Iterator[Completion]:
    with closing(ProgressLine("Generating", total, "samples")) as progress:
        for completion in completions:
            progress.advance(1)
            yield completion
