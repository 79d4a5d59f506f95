"""`deepy eval`: run lm-evaluation-harness on a model, or on every checkpoint of a run, with no export."""

import argparse
import json
import os
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.format import step_folder
from megatron.checkpoint.opening import DivergedError
from megatron.files import read_json
from megatron.jobs.loading import InferenceJob
from megatron.jobs.output_file import OutputFile
from megatron.messages import UserError, import_extra, say
from megatron.paths import expand_path, local_path
from megatron.plan.save_folder import steps_of_run
from megatron.run.arguments import Parser
from megatron.run.model_arguments import add_model_arguments, is_spare_rank, open_job_from_args
from megatron.storage.bucket import storage_path
from megatron.tracking.metrics_file import FILE_NAME, MetricsWriter, read_metrics

if TYPE_CHECKING:
    from megatron.jobs.evaluate import Evaluator

# The longest prompt that a task such as RULER may be asked to generate, unless the model's context is longer.
_MAX_SYNTHETIC_PROMPT_TOKENS = 2**20


def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    if is_spare_rank():
        return
    import_extra("lm_eval", "eval", "deepy eval")
    if args.limit is not None and not 0 < args.limit < sys.maxsize:
        raise UserError(f"--limit must be a number of examples, or a share below 1, not {args.limit:g}.")
    if (args.num_fewshot or 0) < 0:
        raise UserError(f"--num_fewshot must be at least 0, not {args.num_fewshot}.")
    if args.all_checkpoints:
        _evaluate_checkpoints(args)
    else:
        _evaluate_model(args)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy eval", description="Run lm-evaluation-harness on a model.")
    add_model_arguments(parser)
    parser.add_argument(
        "--eval_tasks",
        "--tasks",
        nargs="+",
        action="extend",
        metavar="TASK",
        help="the tasks to run: task names, group names or YAML files",
    )
    parser.add_argument(
        "--include_path",
        "--include-path",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of additional task definitions; repeatable",
    )
    parser.add_argument(
        "--num_fewshot",
        "--num-fewshot",
        type=int,
        metavar="N",
        help="the number of few-shot examples in each prompt (default: the task's own)",
    )
    parser.add_argument(
        "--limit", type=float, metavar="N", help="score only N examples of each task; a value below 1 is a fraction"
    )
    parser.add_argument(
        "--apply_chat_template",
        "--apply-chat-template",
        action="store_true",
        help="format the prompts with the model's chat template",
    )
    parser.add_argument(
        "--all_checkpoints",
        "--all-checkpoints",
        action="store_true",
        help="evaluate every checkpoint of the run; --output is then a folder (default: eval_results)",
    )
    parser.add_argument(
        "--log_samples", "--log-samples", action="store_true", help="keep each example's responses in the results"
    )
    parser.add_argument(
        "--metadata",
        type=_json_object,
        default={},
        metavar="JSON",
        help="a JSON object of settings for tasks that generate their own data, such as RULER",
    )
    parser.add_argument("--output", metavar="FILE", help="the results file (default: `eval_results_<time>.json`)")
    parser.add_argument("--overwrite", action="store_true", help="replace the results file if it exists")
    parser.add_argument(
        "--eval_results_prefix", metavar="TEXT", help="a prefix for the default name of the results file"
    )
    return parser


def _evaluate_model(args: argparse.Namespace) -> None:
    job = open_job_from_args(args)
    task_names = _resolve_task_names(args, job)
    output = _resolve_output(args, job, args.output)
    with _open_evaluator(args, job, task_names) as evaluator:
        evaluator.evaluate(job, output)


def _evaluate_checkpoints(args: argparse.Namespace) -> None:
    """Write a results file for each checkpoint of the run, and all scores to one `metrics.jsonl`."""
    try:
        job = open_job_from_args(args)
    except DivergedError as error:  # the run's earlier checkpoints can still be evaluated
        job = open_job_from_args(args, model=str(error.folder))
    steps = _list_steps(job)
    task_names = _resolve_task_names(args, job)
    folder = local_path(args.output or "eval_results")
    metrics_path = folder / FILE_NAME
    if metrics_path.is_file() and metrics_path.stat().st_size and not read_metrics(metrics_path).runs:
        raise UserError(f"{metrics_path} exists, and holds no metrics of Deepy's. Choose another --output.")
    outputs = {step: _resolve_output(args, job, str(folder / f"global_step{step}.json")) for step in steps}

    with _open_evaluator(args, job, task_names) as evaluator:
        run_folder = storage_path(job.stored.source).parent
        metrics = MetricsWriter(folder, str(run_folder), steps[0] - 1)
        for step in steps:
            step_job = open_job_from_args(args, model=str(step_folder(run_folder, step)))
            if step_job.stored.progress and step_job.stored.progress.diverged:
                continue  # opening it has reported that
            metrics.record(step, evaluator.evaluate(step_job, outputs[step]))
        say(f"wrote {metrics_path}, which `deepy plot {folder}` draws")


def _list_steps(job: InferenceJob) -> list[int]:
    if job.config.checkpoint.iteration is not None:
        raise UserError("--all-checkpoints and `iteration` exclude each other. Keep one.")
    steps = []
    if job.stored.progress:
        steps = steps_of_run(storage_path(job.stored.source).parent)
    if not steps:
        raise UserError(f"{job.stored.source} is one model, and --all-checkpoints needs a run's folder.")
    return steps


def _resolve_task_names(args: argparse.Namespace, job: InferenceJob) -> list[str]:
    config = job.config.evaluation
    if args.eval_tasks:
        config = config.model_copy(update={"eval_tasks": args.eval_tasks})
    if not config.task_names:
        raise UserError("no task is named. Add --eval_tasks, as in --eval_tasks lambada_openai piqa.")
    return list(config.task_names)


def _open_evaluator(
    args: argparse.Namespace, job: InferenceJob, task_names: list[str]
) -> "AbstractContextManager[Evaluator]":
    """Combine the flags with the config's keys, over which they win."""
    from megatron.jobs.evaluate import EvalOptions, open_evaluator  # needs the `eval` extra

    _validate_metadata(args.metadata, max(job.config.model.max_position_embeddings, _MAX_SYNTHETIC_PROMPT_TOKENS))
    config = job.config.evaluation
    options = EvalOptions(
        task_names=task_names,
        include_paths=[expand_path(path) for path in args.include_path],
        metadata=args.metadata,
        num_fewshot=config.eval_num_fewshot if args.num_fewshot is None else args.num_fewshot,
        limit=args.limit or config.eval_tasks_limit,
        log_samples=args.log_samples,
        apply_chat_template=args.apply_chat_template,
    )
    return open_evaluator(options, job.tokenizer)


def _validate_metadata(metadata: dict[str, Any], longest: int) -> None:
    lengths = metadata.get("max_seq_lengths", [])
    if not isinstance(lengths, list) or not all(type(length) is int and 0 < length <= longest for length in lengths):
        raise UserError(f"`max_seq_lengths` in --metadata must be a list of lengths up to {longest}, such as [4096].")


def _resolve_output(args: argparse.Namespace, job: InferenceJob, given: str | None) -> OutputFile:
    """Return the results file, and check now that it can be written, since the evaluation may take hours.

    `given` is a file, or a folder in which the file gets its default name.
    """
    name = f"eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}.json"
    prefix = args.eval_results_prefix or job.config.evaluation.eval_results_prefix
    default = f"{prefix}_{name}" if prefix else name
    path = local_path(given or default)
    named_by = None
    if path.is_dir():
        path = path / name
    elif given is not None:
        named_by = "--output"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"the results cannot go to {path}: {error.strerror}. Choose another --output.") from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"the results cannot go to {path}, which is read-only. Choose another --output.")
    return OutputFile(path, named_by, args.overwrite, _is_results_file)


def _is_results_file(path: Path) -> bool:
    try:
        return read_json(path).keys() >= {"results", "configs", "n-shot"}
    except UserError:
        return False


def _json_object(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"max_seq_lengths": [4096]}'""")
    return content
