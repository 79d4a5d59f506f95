"""Settings that a recurrent mixer cannot work with, and its keys that are idle."""

from megatron.config.keys import RunConfig
from megatron.config.report import Report


def check_recurrent(config: RunConfig, report: Report) -> None:
    pass
