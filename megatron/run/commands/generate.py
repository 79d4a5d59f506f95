"""`deepy generate`: sample text from a model."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from megatron.config.schema.inference import GenerationConfig
from megatron.jobs.generate import LARGEST_INPUT, SAMPLING_KEYS, Completion, TextGenerator, typed_prompts
from megatron.jobs.loading import InferenceJob, explain_out_of_memory, generate, sampling_config
from megatron.jobs.precompute import precompute
from megatron.jobs.prompt_files import USUAL_FIELDS, Prompt, is_one_turn, read_prompts
from megatron.messages import UserError, notice, say, tell
from megatron.paths import local_path
from megatron.progress import ProgressLine
from megatron.run.arguments import Parser
from megatron.run.model_arguments import OutputFile, add_model_arguments, is_spare_rank, open_job_from_args
from megatron.run.text_arguments import add_reader_arguments, read_options
from megatron.text.records import to_json


def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    if is_spare_rank():
        return
    job = open_job_from_args(args)
    if job.config.generation.text_gen_type == "precompute":
        with explain_out_of_memory():
            return precompute(job)
    config = sampling_config(job)
    prompts = _prompts(args, config)
    if prompts and not config.apply_chat_template and _needs_template(prompts, job):
        # `system_prompt` goes with the key, and has been named as ignored.
        config = config.model_copy(update={"apply_chat_template": True, "system_prompt": None})
    output = _output(args, job, is_wanted=prompts is not None and not args.prompt)
    with explain_out_of_memory():
        if prompts is None:
            samples = _interactive(job.sampler(config))
        else:
            samples = generate(job, config, [p.content for p in prompts], [p.label for p in prompts])
        if args.output and prompts:
            samples = _counted(samples, len(prompts))
        else:
            samples = _shown(samples, config.apply_chat_template)
        _write(samples, prompts or (), output)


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


def _prompts(args: argparse.Namespace, config: GenerationConfig) -> list[Prompt] | None:
    """None where they will be typed."""
    kind = config.text_gen_type or ("input-file" if config.sample_input_file else "unconditional")
    if args.input or (kind == "input-file" and not args.prompt):
        if not (name := args.input or config.sample_input_file):
            raise UserError("`text_gen_type: input-file` needs `sample_input_file`, the file of prompts.")
        options = read_options(args, [args.prompt_field] if args.prompt_field else USUAL_FIELDS)
        return read_prompts(name, args.prompt_field, options, config.prompt_end, args.skip_bad_records)
    if args.prompt_field:
        raise UserError("--prompt-field is for a file of records. Name that with --input.")
    if args.prompt:
        return [Prompt(text, f"prompt {number}") for number, text in enumerate(args.prompt, 1)]
    if kind == "interactive":
        return None
    if config.num_samples > 1 and not any(getattr(config, key) for key in SAMPLING_KEYS):
        notice("at `temperature: 0` all samples are the same. Add --set temperature=1.")
    return [Prompt("", "the empty prompt")] * config.num_samples


def _needs_template(prompts: Sequence[Prompt], job: InferenceJob) -> bool:
    """Messages go through the model's chat template. If it has none, a single turn is plain text, as in training."""
    chats = [prompt.content for prompt in prompts if prompt.is_chat and not isinstance(prompt.content, str)]
    if getattr(job.tokenizer, "chat_template", None):
        return bool(chats)
    return not all(map(is_one_turn, chats))


def _output(args: argparse.Namespace, job: InferenceJob, is_wanted: bool) -> OutputFile | None:
    config = job.config.generation
    path = args.output or local_path(config.sample_output_file)
    named_by = None
    if args.output:
        named_by = "--output"
    elif "sample_output_file" in job.given_keys:
        named_by = "`sample_output_file`"
    elif not is_wanted:
        return None
    source = local_path(args.input or config.sample_input_file or "")
    is_input = path.is_file() and source.is_file() and os.path.samefile(path, source)
    if is_input and (named_by or args.overwrite):
        raise UserError(f"{named_by or 'the output'} {path} is also the file of prompts. Choose another.")
    return OutputFile(path, named_by, args.overwrite, lambda path: not is_input and _holds_samples(path))


def _holds_samples(path: Path) -> bool:
    """Lines with a record's fields could be anyone's, so only those with GPT-NeoX's count."""
    names = {field.name for field in fields(Completion)}
    try:
        with path.open("rb") as file:
            return all(json.loads(line).keys() == names for line in iter(lambda: file.readline(LARGEST_INPUT), b""))
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _interactive(sampler: TextGenerator) -> Iterator[Completion]:
    for prompt in typed_prompts(_typed_lines(), sampler.config.prompt_end):
        try:
            sampler.encode(prompt)
        except UserError as error:
            notice(str(error))
        else:
            yield from sampler.complete([prompt])


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            tell("prompt> ", end="")
        if not (line := sys.stdin.readline(LARGEST_INPUT + 1)):
            return
        yield line


def _shown(samples: Iterable[Completion], as_chat: bool) -> Iterator[Completion]:
    for number, sample in enumerate(samples):
        if number:
            say("-" * 40)
        say(f"{sample.context}\n\n{sample.text}" if as_chat else sample.context + sample.text)
        yield sample


def _counted(samples: Iterable[Completion], total: int) -> Iterator[Completion]:
    with closing(ProgressLine("Generating", total, "samples")) as progress:
        for sample in samples:
            progress.advance(1)
            yield sample


def _write(samples: Iterable[Completion], prompts: Sequence[Prompt], output: OutputFile | None) -> None:
    """The file is opened at the first sample, so that a mistake before it leaves an earlier file alone."""
    file = None
    messages = set()
    count = 0
    with ExitStack() as stack:
        for count, sample in enumerate(samples, 1):
            if sample.message and sample.message not in messages:
                messages.add(sample.message)
                notice(sample.message)
            if output is None:
                continue
            record = prompts[count - 1].record if prompts else None
            line = json.dumps(asdict(sample)) if record is None else to_json(_with_text(record.fields, sample.text))
            try:
                file = file or stack.enter_context(output.open())
                file.write(f"{line}\n".encode())
                file.flush()
            except OSError as error:
                raise UserError(f"the samples cannot be written to {output.path}: {error.strerror}.") from None
    if output is not None and file is not None:
        notice(f"wrote {count:,} {'sample' if count == 1 else 'samples'} to {output.path}")


def _with_text(record: dict[str, Any], text: str) -> dict[str, Any]:
    """The record's own `text` stays, under another name."""
    name = "text"
    while name in record:
        name = f"input_{name}"
    return {name if key == "text" else key: value for key, value in record.items()} | {"text": text}
