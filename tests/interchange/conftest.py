import pytest

from megatron.run.cli import main


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its message."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        return capsys.readouterr().err.partition("error: ")[2]

    return run
