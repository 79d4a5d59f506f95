"""The experiment trackers: TensorBoard, Weights & Biases and Comet.

W&B's and Comet's libraries are optional, and are imported only when their tracker starts. Their API keys come from
`wandb login` and `comet login`, or WANDB_API_KEY and COMET_API_KEY, and never pass through Deepy.
"""

import hashlib
import html
import os
import re
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils.tensorboard import SummaryWriter

from megatron.config.schema.training import LoggingConfig
from megatron.messages import install_command, notice

WANDB_LOGIN_SECONDS = 30.0
WANDB_FINISH_SECONDS = 60.0
# By default Comet also uploads the code, the git patch, the console's text and a description of the machine.
_COMET_DISABLED_OPTIONS = (
    "log_code",
    "log_graph",
    "auto_param_logging",
    "auto_metric_logging",
    "parse_args",
    "log_env_details",
    "log_git_metadata",
    "log_git_patch",
    "auto_log_co2",
)


@dataclass(frozen=True)
class Histogram:
    """Bucket counts and moments. Ranks can add these up, since none of them holds a whole tensor."""

    edges: Sequence[float]
    """Ascending, and one more than there are counts."""
    counts: Sequence[float]
    min: float
    max: float
    sum: float
    sum_squares: float
    n: int


class Tracker(Protocol):
    """What the Reporter needs of a tracker. Any method may raise."""

    def record(self, step: int, values: Mapping[str, float]) -> None: ...

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None: ...

    def text(self, step: int, name: str, text: str) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoardTracker:
    """Writes event files, and flushes them after every record."""

    def __init__(self, folder: Path, start_step: int) -> None:
        # purge_step hides what an earlier attempt wrote past the checkpoint. Step 0's records are written again.
        purge_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(folder), purge_step=purge_step, max_queue=1000)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, histogram in histograms.items():
            # TensorBoard knows only each bucket's upper edge, so an empty bucket marks the first lower one.
            limits = list(histogram.edges)
            counts = [0, *histogram.counts]
            moments = (histogram.min, histogram.max, histogram.n, histogram.sum, histogram.sum_squares)
            self._writer.add_histogram_raw(name, *moments, limits, counts, step)
        self._writer.flush()

    def text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, f"<pre>{html.escape(text)}</pre>", step)  # otherwise it is read as Markdown
        self._writer.flush()

    def graph(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the tracer's warnings concern running the trace, which is only drawn
            self._writer.add_graph(model, tokens, use_strict_trace=False)
        self._writer.flush()

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        rows = matrix.detach()[: len(labels)].float().cpu()  # padding rows have no label
        self._writer.add_embedding(rows, [_escape_label(label) for label in labels], global_step=step, tag="tokens")

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandbTracker:
    """Logs to one W&B run, which a resumed job continues."""

    def __init__(self, config: LoggingConfig, folder: Path | None, run_id: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError:
            raise RuntimeError(f"it is not installed: run `{install_command('wandb')}`") from None
        # Keys left at their defaults are not passed on, so that W&B's variables and `wandb login --host` apply.
        host_option = {}
        if config.wandb_host != LoggingConfig().wandb_host:
            host_option["base_url"] = config.wandb_host
        project = None
        if "wandb_project" not in config.model_fields_set:
            project = os.environ.get("WANDB_PROJECT")
        options = wandb.Settings(
            console="off",
            quiet=True,
            login_timeout=WANDB_LOGIN_SECONDS,
            finish_timeout=WANDB_FINISH_SECONDS,
            finish_timeout_raises=True,
            **host_option,
        )
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        start = partial(
            wandb.init,
            resume="allow",
            project=project or config.wandb_project,
            entity=config.wandb_team,
            group=config.wandb_group,
            name=config.wandb_run_name,
            dir=os.environ.get("WANDB_DIR") or folder,
            settings=options,
        )
        self._wandb = wandb
        self._run = _start_wandb_run(start, os.environ.get("WANDB_RUN_ID") or run_id, folder)
        self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step cannot go back, so it would drop a resumed run's first records.
        self._run.define_metric("*", step_metric="step")

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        record: dict[str, Any] = {"step": step}
        for name, histogram in histograms.items():
            record[name] = self._wandb.Histogram(np_histogram=(list(histogram.counts), list(histogram.edges)))
        self._run.log(record)

    def text(self, step: int, name: str, text: str) -> None:
        self._run.log({"step": step, name: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class CometTracker:
    """Logs to one Comet experiment, which a resumed job continues."""

    def __init__(self, config: LoggingConfig, folder: Path | None, run_id: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")
        os.environ.setdefault("COMET_ERROR_TRACKING_ENABLE", "false")
        try:
            import comet_ml
        except ImportError:
            raise RuntimeError(f"it is not installed: run `{install_command('comet')}`") from None
        options = comet_ml.ExperimentConfig(
            name=config.comet_experiment_name,
            tags=list(config.comet_tags or ()),
            offline_directory=os.environ.get("COMET_OFFLINE_DIRECTORY") or str((folder or Path()) / "comet"),
            auto_output_logging=False,
            display_summary_level=0,
            **dict.fromkeys(_COMET_DISABLED_OPTIONS, False),
        )
        self._experiment = comet_ml.start(
            workspace=config.comet_workspace,
            project_name=config.comet_project,
            experiment_key=hashlib.sha256(run_id.encode()).hexdigest()[:32],  # the same after a restart
            experiment_config=options,
        )
        self._experiment.log_parameters(dict(settings))
        self._experiment.log_others(config.comet_others or {})

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self._experiment.log_metrics(dict(values), step=step)

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        raise RuntimeError("only TensorBoard and W&B take them")

    def text(self, step: int, name: str, text: str) -> None:
        self._experiment.log_text(text, step=step, metadata={"name": name})

    def close(self, failed: bool) -> None:
        self._experiment.end()


def _escape_label(label: str) -> str:
    """Make a token's text visible in the projector, which reads a label per line, splits at tabs, and drops blanks."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in label)
    return re.sub(r"^ +| +$", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), escaped) or "(empty)"


def _start_wandb_run(start: Callable[..., Any], run_id: str, folder: Path | None) -> Any:
    """Start or resume the run with this id, or with a new one if the user has deleted it on W&B.

    W&B never accepts a deleted run's id again. The new id is stored in `folder`, so that restarts share it.
    """
    id_file = folder / f".wandb-id-{run_id}" if folder else None
    try:
        if id_file and id_file.exists():
            return start(id=id_file.read_text("utf-8"))
        return start(id=run_id)
    except Exception as error:
        if "previously created and deleted" not in str(error):
            raise
    new_id = f"{run_id}-{secrets.token_hex(2)}"
    notice(f"this run was deleted on W&B, so it goes on there as {new_id}.")
    if id_file:
        id_file.write_text(new_id, "utf-8")
    return start(id=new_id)
