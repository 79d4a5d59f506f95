"""A torch profiler trace of the chosen steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from megatron.config.training import LoggingConfig

TOP_KERNELS = 15


class StepProfiler:
    """Does nothing unless `profile` is set and it is given a folder."""

    def __init__(self, config: LoggingConfig, folder: Path | None, say: Callable[[str], None]) -> None:
        self._steps = range(0)
        if config.profile:
            self._steps = range(config.profile_step_start, config.profile_step_stop + 1)
        self._folder = folder
        self._say = say
        self._profile: profile | None = None

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if self._folder is not None and step in self._steps and self._profile is None:
            activities = [ProfilerActivity.CPU]
            if torch.cuda.is_available():
                activities.append(ProfilerActivity.CUDA)
            self._profile = profile(activities=activities)
            self._profile.start()
        yield
        if self._steps and step == self._steps[-1]:
            self.finish()

    def finish(self) -> None:
        if self._profile is None or self._folder is None:
            return
        finished = self._profile
        self._profile = None
        finished.stop()
        self._folder.mkdir(parents=True, exist_ok=True)
        trace = self._folder / f"profile-from-step-{self._steps[0]}.json"
        finished.export_chrome_trace(str(trace))
        order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        self._say(finished.key_averages().table(sort_by=order, row_limit=TOP_KERNELS))
        self._say(f"wrote the trace {trace}; Perfetto and chrome://tracing open it")
