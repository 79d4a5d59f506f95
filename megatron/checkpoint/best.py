"""`best.json` in a run's folder, which names the checkpoint with the best value of a metric."""

from pydantic import BaseModel, ValidationError

from megatron.files import read_json
from megatron.messages import UserError
from megatron.storage.bucket import StoragePath, write_atomically
from megatron.storage.cache import fetch_file

BEST_FILE = "best.json"
VERSION = 1


class BestRecord(BaseModel):
    version: int = VERSION
    step: int
    metric: str
    value: float
    stretch: str | None = None
    """The id of the checkpoint's last stretch, since a run that goes back may save the same step again."""
    measured: str | None = None
    """Stands for the samples and the settings that the value was measured with."""


def read_best(run: StoragePath) -> BestRecord | None:
    if not (path := run / BEST_FILE).is_file():
        return None
    if (content := read_json(fetch_file(path))).get("version") != VERSION:
        raise UserError(f"{path} has format {content.get('version')!r}. Upgrade Deepy to read it.")
    try:
        return BestRecord.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Remove it, and the run keeps its best checkpoint from now on.") from None


def write_best(run: StoragePath, best: BestRecord) -> None:
    write_atomically(run / BEST_FILE, best.model_dump_json().encode())
