"""`deepy eval`: run lm-evaluation-harness on a model, with no export."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron.checkpoint.format import step_folder
from megatron.checkpoint.opening import DivergedError
from megatron.files import read_json
from megatron.jobs.loading import InferenceJob, explain_out_of_memory
from megatron.messages import UserError, import_extra, say
from megatron.paths import expand_path, local_path
from megatron.plan.continuation import steps_of_run
from megatron.run.arguments import Parser
from megatron.run.model_arguments import OutputFile, add_model_arguments, is_spare_rank, open_job_from_args
from megatron.storage.bucket import storage_path
from megatron.tracking.metrics_file import FILE_NAME, MetricsWriter, read_metrics

_LONGEST_MADE_PROMPT = 2**20


def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    if is_spare_rank():
        return
    harness = import_extra("lm_eval", "eval", "deepy eval")
    _check_numbers(args)
    job = _job_to_walk(args) if args.all_checkpoints else open_job_from_args(args)
    steps = _steps_to_walk(job) if args.all_checkpoints else []
    config = job.config.evaluation
    names = (config.model_copy(update={"eval_tasks": args.eval_tasks}) if args.eval_tasks else config).task_names
    if not names:
        raise UserError("no task is named. Add --eval_tasks, as in --eval_tasks lambada_openai piqa.")
    prefix, walk = args.eval_results_prefix or config.eval_results_prefix, local_path(args.output or "eval_results")
    if steps:
        _check_walk_folder(walk)
    else:
        output = _results_file(args.output, prefix, args.overwrite)
    step_files = {step: _results_file(str(walk / f"global_step{step}.json"), prefix, args.overwrite) for step in steps}

    from megatron.jobs.evaluate import HarnessModel, flatten_scores, load_tasks

    _check_lengths(args.metadata, max(job.config.model.max_position_embeddings, _LONGEST_MADE_PROMPT))
    with tempfile.TemporaryDirectory() as folder, explain_out_of_memory(), _explaining_tasks():
        job.tokenizer.save_huggingface(Path(folder))
        # Tasks such as RULER load a tokenizer by one of these names, to make prompts of a given length.
        metadata = {"pretrained": folder, "tokenizer": folder} | args.metadata
        manager, tasks = load_tasks(names, [expand_path(path) for path in args.include_path], metadata)

        def evaluate(job: InferenceJob, file: OutputFile) -> dict[str, Any]:
            seed = job.config.training.seed
            results = harness.simple_evaluate(
                model=HarnessModel(job.load(), job.tokenizer, Path(folder), job.defaults, job.batch_size, seed),
                tasks=tasks,
                task_manager=manager,
                num_fewshot=config.eval_num_fewshot if args.num_fewshot is None else args.num_fewshot,
                batch_size=job.batch_size,
                limit=args.limit or config.eval_tasks_limit,
                log_samples=args.log_samples,
                apply_chat_template=args.apply_chat_template,
            )
            results["config"]["model"] = job.stored.source
            _report(results, file)
            return results

        if not steps:
            evaluate(job, output)
            return
        run = storage_path(job.stored.source).parent
        curves = MetricsWriter(walk, str(run), steps[0] - 1)
        for step in steps:
            one = open_job_from_args(argparse.Namespace(**vars(args) | {"model": str(step_folder(run, step))}))
            if one.stored.progress and one.stored.progress.diverged:
                continue  # opening it has said so
            curves.record(step, flatten_scores(evaluate(one, step_files[step]))[0])
        say(f"wrote {walk / FILE_NAME}, which `deepy plot {walk}` draws")


def _job_to_walk(args: argparse.Namespace) -> InferenceJob:
    """A run that has diverged still has sound checkpoints to score."""
    try:
        return open_job_from_args(args)
    except DivergedError as error:
        return open_job_from_args(argparse.Namespace(**vars(args) | {"model": str(error.folder)}))


def _steps_to_walk(job: InferenceJob) -> list[int]:
    if job.config.checkpoint.iteration is not None:
        raise UserError("--all-checkpoints and `iteration` exclude each other. Keep one.")
    if not (job.stored.progress and (steps := steps_of_run(storage_path(job.stored.source).parent))):
        raise UserError(f"{job.stored.source} is one model, and --all-checkpoints needs a run's folder.")
    return steps


@contextmanager
def _explaining_tasks() -> Iterator[None]:
    """The harness refuses with these, for example where a task has fewer examples than --num_fewshot."""
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise UserError(f"lm-evaluation-harness stopped: {error}\nCheck --num_fewshot and the task's file.") from None


def _check_numbers(args: argparse.Namespace) -> None:
    if args.limit is not None and not 0 < args.limit < sys.maxsize:
        raise UserError(f"--limit must be a number of examples, or a share below 1, not {args.limit:g}.")
    if (args.num_fewshot or 0) < 0:
        raise UserError(f"--num_fewshot must be at least 0, not {args.num_fewshot}.")


def _check_lengths(metadata: dict[str, Any], longest: int) -> None:
    lengths = metadata.get("max_seq_lengths", [])
    if not isinstance(lengths, list) or not all(type(length) is int and 0 < length <= longest for length in lengths):
        raise UserError(f"`max_seq_lengths` in --metadata must be a list of lengths up to {longest}, such as [4096].")


def _json_object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"max_seq_lengths": [4096]}'""")
    return content


def _results_file(named: str | None, prefix: str, overwrite: bool) -> OutputFile:
    """Checked before the evaluation, which may take hours."""
    name = f"eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}.json"
    path = local_path(named or (f"{prefix}_{name}" if prefix else name))
    is_named = named is not None and not path.is_dir()
    path = path / name if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"the results cannot go to {path}: {error.strerror}. Choose another --output.") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"the results cannot go to {path}, which is read-only. Choose another --output.")
    return OutputFile(path, "--output" if is_named else None, overwrite, _holds_results)


def _holds_results(path: Path) -> bool:
    try:
        return read_json(path).keys() >= {"results", "configs", "n-shot"}
    except UserError:
        return False


def _check_walk_folder(folder: Path) -> None:
    """Its curves are appended to."""
    if (path := folder / FILE_NAME).is_file() and path.stat().st_size and not read_metrics(path).runs:
        raise UserError(f"{path} exists, and holds no metrics of Deepy's. Choose another --output.")


def _report(results: dict[str, Any], output: OutputFile) -> None:
    from lm_eval.utils import handle_non_serializable, make_table

    try:
        output.write_whole(json.dumps(results, indent=2, default=handle_non_serializable).encode() + b"\n")
    except OSError as error:
        raise UserError(f"the results above cannot be written to {output.path}: {error.strerror}.") from None
    finally:
        say(make_table(results))
        if results.get("groups"):
            say(make_table(results, "groups"))
    say(f"wrote {output.path}")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy eval", description="Run lm-evaluation-harness on a model.")
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "--eval_tasks",
        "--tasks",
        nargs="+",
        action="extend",
        metavar="TASK",
        help="the tasks to run: task names, group names or YAML files",
    )
    add(
        "--include_path",
        "--include-path",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of additional task definitions; repeatable",
    )
    add(
        "--num_fewshot",
        "--num-fewshot",
        type=int,
        metavar="N",
        help="the number of few-shot examples in each prompt (default: the task's own)",
    )
    add("--limit", type=float, metavar="N", help="score only N examples of each task; a value below 1 is a fraction")
    add(
        "--apply_chat_template",
        "--apply-chat-template",
        action="store_true",
        help="format the prompts with the model's chat template",
    )
    add(
        "--all_checkpoints",
        "--all-checkpoints",
        action="store_true",
        help="evaluate every checkpoint of the run; --output is then a folder (default: eval_results)",
    )
    add("--log_samples", "--log-samples", action="store_true", help="keep each example's responses in the results")
    add(
        "--metadata",
        type=_json_object,
        default={},
        metavar="JSON",
        help="a JSON object of settings for tasks that generate their own data, such as RULER",
    )
    add("--output", metavar="FILE", help="the results file (default: `eval_results_<time>.json`)")
    add("--overwrite", action="store_true", help="replace the results file if it exists")
    add("--eval_results_prefix", metavar="TEXT", help="a prefix for the default name of the results file")
    return parser
