"""A histogram that ranks can add up, since none of them holds a whole tensor.

A run's TensorBoard files.

A run on Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY, and never passes through Deepy.

An experiment on Comet. The key comes from `comet login` or COMET_API_KEY, and never passes through Deepy.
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
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from megatron.config.schema.training import LoggingConfig
from megatron.messages import install_command, notice


@dataclass(frozen=True)
class Histogram:
    edges: Sequence[float]
    """Ascending, and one more than there are counts."""
    counts: Sequence[float]
    min: float
    max: float
    sum: float
    sum_squares: float
    n: int


class TensorBoardTracker:
    def __init__(self, folder: Path, start_step: int) -> None:
        # purge_step hides what an earlier attempt wrote past the checkpoint. Step 0's records are written again.
        purge_step = start_step + 1 if start_step else 0
        self._writer = SummaryWriter(str(folder), purge_step=purge_step, max_queue=1000)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, h in histograms.items():
            # TensorBoard knows only each bucket's upper edge, so an empty bucket marks the first lower one.
            limits = list(h.edges)
            counts = [0, *h.counts]
            self._writer.add_histogram_raw(name, h.min, h.max, h.n, h.sum, h.sum_squares, limits, counts, step)
        self._writer.flush()

    def text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, f"<pre>{html.escape(text)}</pre>", step)  # otherwise it is read as Markdown
        self._writer.flush()

    def graph(self, model: torch.nn.Module, tokens: torch.Tensor) -> None:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the tracer's doubts concern running the trace, which is only drawn
            self._writer.add_graph(model, tokens, use_strict_trace=False)
        self._writer.flush()

    def embeddings(self, step: int, matrix: torch.Tensor, labels: Sequence[str]) -> None:
        rows = matrix.detach()[: len(labels)].float().cpu()  # padding rows have no label
        self._writer.add_embedding(rows, [_visible(label) for label in labels], global_step=step, tag="tokens")

    def close(self) -> None:
        self._writer.close()


def _visible(label: str) -> str:
    """The projector reads one label per line, splits at tabs, and drops blank lines."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in label)
    return re.sub(r"^ +| +$", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), escaped) or "(empty)"


_PATIENCE_SECONDS = 30.0
FINISH_SECONDS = 60.0


class WandbTracker:
    def __init__(self, config: LoggingConfig, folder: Path | None, run_id: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError:
            raise RuntimeError(f"it is not installed: run `{install_command('wandb')}`") from None
        # What the config leaves at its default is left unsaid, so that W&B's variables and `wandb login --host` hold.
        host_option = {}
        if config.wandb_host != LoggingConfig().wandb_host:
            host_option["base_url"] = config.wandb_host
        project = None
        if "wandb_project" not in config.model_fields_set:
            project = os.environ.get("WANDB_PROJECT")
        options = wandb.Settings(
            console="off",
            quiet=True,
            login_timeout=_PATIENCE_SECONDS,
            finish_timeout=FINISH_SECONDS,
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
        self._run = _under_a_free_id(start, os.environ.get("WANDB_RUN_ID") or run_id, folder)
        self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step cannot go back, so it would drop a resumed run's first records.
        self._run.define_metric("*", step_metric="step")

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        drawn = {n: self._wandb.Histogram(np_histogram=(list(h.counts), list(h.edges))) for n, h in histograms.items()}
        self._run.log({"step": step, **drawn})

    def text(self, step: int, name: str, text: str) -> None:
        self._run.log({"step": step, name: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def close(self, failed: bool = False) -> None:
        self._run.finish(exit_code=int(failed))


def _under_a_free_id(start: Callable[..., Any], run_id: str, folder: Path | None) -> Any:
    """W&B never takes a deleted run's id again. The id that replaces it is kept, so that restarts share it."""
    record = folder / f".wandb-id-{run_id}" if folder else None
    try:
        if record and record.exists():
            return start(id=record.read_text("utf-8"))
        return start(id=run_id)
    except Exception as error:
        if "previously created and deleted" not in str(error):
            raise
    fresh = f"{run_id}-{secrets.token_hex(2)}"
    notice(f"this run was deleted on W&B, so it goes on there as {fresh}.")
    if record:
        record.write_text(fresh, "utf-8")
    return start(id=fresh)


# By default Comet also uploads the code, the git patch, the console's text and a description of the machine.
_UNASKED = """log_code log_graph auto_param_logging auto_metric_logging parse_args log_env_details log_git_metadata
    log_git_patch auto_log_co2"""


class CometTracker:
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
            **dict.fromkeys(_UNASKED.split(), False),
        )
        self._experiment = comet_ml.start(
            workspace=config.comet_workspace,
            project_name=config.comet_project,
            experiment_key=hashlib.sha256(run_id.encode()).hexdigest()[:32],  # so that a resumed run goes on in it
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

    def close(self) -> None:
        self._experiment.end()
