"""A run on Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY, and never passes through Deepy."""

import html
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.config.training import LoggingConfig
from megatron.tracking.histogram import Histogram

_PATIENCE_SECONDS = 30.0


class WandbLog:
    def __init__(self, config: LoggingConfig, folder: Path | None, run_id: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb
        except ImportError:
            raise RuntimeError('it is not installed: run `pip install ".[wandb]"` in a clone of Deepy') from None
        # The default host is left unsaid, so that WANDB_BASE_URL and `wandb login --host` hold.
        chosen_host = config.wandb_host != LoggingConfig().wandb_host
        options = wandb.Settings(
            console="off",
            quiet=True,
            login_timeout=_PATIENCE_SECONDS,
            **({"base_url": config.wandb_host} if chosen_host else {}),
        )
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._wandb = wandb
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            project=config.wandb_project,
            entity=config.wandb_team,
            group=config.wandb_group,
            name=config.wandb_run_name,
            dir=folder,
            settings=options,
        )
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
