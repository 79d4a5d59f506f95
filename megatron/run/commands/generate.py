"""`deepy generate`: sample text from a model."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from megatron.config.inference import GenerationConfig
from megatron.infer.defaults import SAMPLING_KEYS
from megatron.infer.one_device import explaining_memory, generate, sampling_config
from megatron.infer.precompute import precompute
from megatron.infer.prompts import LARGEST_INPUT, Sample, Sampler, read_prompts, typed_prompts
from megatron.messages import UserError, notice, say, tell
from megatron.run.arguments import Parser
from megatron.run.model_arguments import add_model_arguments, is_spare_rank, job_from


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="deepy generate",
        description="Sample text from a model. Sampling is set by config keys, as in --set temperature=0.8.",
    )
    add_model_arguments(parser)
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="continue this text; repeatable")
    args = parser.parse_intermixed_args(argv)
    if is_spare_rank():
        return
    job = job_from(args)
    if job.config.generation.text_gen_type == "precompute":
        with explaining_memory():
            return precompute(job)
    config = sampling_config(job)
    prompts = args.prompt or _configured_prompts(config)
    keeps_samples = "sample_output_file" in job.given_keys or not (args.prompt or prompts is None)
    output = _output_path(config) if keeps_samples else None
    with explaining_memory():
        _report(
            _interactive(job.sampler(config)) if prompts is None else generate(job, config, prompts),
            output,
            config.apply_chat_template,
        )


def _configured_prompts(config: GenerationConfig) -> list[str] | None:
    """None where they will be typed."""
    kind = config.text_gen_type or ("input-file" if config.sample_input_file else "unconditional")
    if kind == "interactive":
        return None
    if kind == "unconditional":
        if config.num_samples > 1 and not any(getattr(config, key) for key in SAMPLING_KEYS):
            notice("at `temperature: 0` all samples are the same. Add --set temperature=1.")
        return [""] * config.num_samples
    if config.sample_input_file is None:
        raise UserError("`text_gen_type: input-file` needs `sample_input_file`, the file of prompts.")
    return read_prompts(Path(config.sample_input_file), config.prompt_end)


def _output_path(config: GenerationConfig) -> Path:
    path = Path(config.sample_output_file)
    if config.sample_input_file and path.resolve() == Path(config.sample_input_file).resolve():
        raise UserError(f"`sample_output_file` {path} is also `sample_input_file`. Choose another.")
    if path.is_dir():
        raise UserError(f"`sample_output_file` {path} is a folder. Name a file.")
    return path


def _interactive(sampler: Sampler) -> Iterator[Sample]:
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


def _report(samples: Iterable[Sample], output: Path | None, as_chat: bool) -> None:
    """The file is opened at the first sample, so that a mistake before it leaves an earlier file alone."""
    file, messages, count = None, set(), 0
    with ExitStack() as stack:
        for count, sample in enumerate(samples, 1):
            say(f"{'-' * 40}\n" * (count > 1) + sample.context + "\n\n" * as_chat + sample.text)
            if sample.message and sample.message not in messages:
                messages.add(sample.message)
                notice(sample.message)
            if output is None:
                continue
            try:
                if file is None:
                    output.parent.mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context(output.open("wb", buffering=0))
                file.write(json.dumps(asdict(sample)).encode() + b"\n")
            except OSError as error:
                raise UserError(f"`sample_output_file` {output} cannot be written: {error.strerror}.") from None
    if file is not None:
        notice(f"wrote {count} sample{'s' * (count > 1)} to {output}")
