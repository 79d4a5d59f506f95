"""`best.json` in a run's folder, which names the checkpoint with the best value of a metric."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from megatron.files import read_json, replacing
from megatron.messages import UserError

BEST_FILE = "best.json"
VERSION = 1


class Best(BaseModel):
    version: int = VERSION
    step: int
    metric: str
    value: float


def read_best(run: Path) -> Best | None:
    if not (path := run / BEST_FILE).exists():
        return None
    if (content := read_json(path)).get("version") != VERSION:
        raise UserError(f"{path} has format {content.get('version')!r}. Upgrade Deepy to read it.")
    try:
        return Best.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Remove it, and the run keeps its best checkpoint from now on.") from None


def write_best(run: Path, best: Best) -> None:
    with replacing(run / BEST_FILE) as file:
        file.write(best.model_dump_json().encode())
