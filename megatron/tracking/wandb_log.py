"""A run on Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY, and never passes through Deepy."""

import html
import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from megatron.config.schema.training import LoggingConfig
from megatron.messages import install_command, notice
from megatron.tracking.histogram import Histogram

_PATIENCE_SECONDS = 30.0
FINISH_SECONDS = 60.0


class WandbLog:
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
