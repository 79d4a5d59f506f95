"""Settings that a mixture of experts cannot work with, and its keys that are idle."""

from megatron.config.keys import RunConfig
from megatron.config.report import Report


def check_experts(config: RunConfig, report: Report) -> None:
    pass
