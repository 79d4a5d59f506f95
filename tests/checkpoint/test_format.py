import subprocess
import sys

from megatron.checkpoint.retention import BestRecord, resolve_best_alias, write_best


def test_the_format_and_retention_import_without_torch():
    code = "import sys, megatron.checkpoint.format, megatron.checkpoint.retention; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_best_names_the_recorded_step_unless_it_is_a_folder_of_its_own(tmp_path):
    best = tmp_path / "best"
    assert resolve_best_alias(best) == best

    write_best(tmp_path, BestRecord(step=3, metric="valid/loss", value=1.0))
    assert resolve_best_alias(best) == tmp_path / "global_step3"
    assert resolve_best_alias(tmp_path / "other") == tmp_path / "other"

    best.mkdir()
    (best / "config.json").touch()
    assert resolve_best_alias(best) == best
