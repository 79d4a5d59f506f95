"""`deepy preprocess`, with the defaults of GPT-NeoX's preprocess_data.py."""

from megatron.run.commands import preprocess


def main(argv: list[str]) -> None:
    preprocess.main(argv, as_gpt_neox=True)
