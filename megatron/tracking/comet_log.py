"""An experiment on Comet. The key comes from `comet login` or COMET_API_KEY, and never passes through Deepy."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.config.schema.training import LoggingConfig
from megatron.messages import install_command
from megatron.tracking.histogram import Histogram

# By default Comet also uploads the code, the git patch, the console's text and a description of the machine.
_UNASKED = """log_code log_graph auto_param_logging auto_metric_logging parse_args log_env_details log_git_metadata
    log_git_patch auto_log_co2"""


class CometLog:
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
