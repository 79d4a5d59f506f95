"""Where a run starts, and the defaults that depend on it."""

import pytest

from megatron.config.schema.training import CheckpointConfig
from megatron.plan.continuation import is_iteration_of_load, loads_itself
from megatron.plan.resolve import resolve_run
from megatron.plan.save_folder import new_identity, write_identity
from megatron.plan.settings import settings_for
from tests.support.runs import write_config
from tests.support.text_tools import preprocess, write_jsonl


@pytest.mark.parametrize("load", ["run", "./run", "run/", "~/run"])
def test_load_that_repeats_save_starts_from_scratch(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    run = resolve_run(settings_for("train", ["tiny"], ["save=run", f"load={load}"]))
    assert run.stored is None and not run.resuming
    assert loads_itself(run.config.checkpoint)


@pytest.mark.parametrize(
    ("load", "iteration", "expected"), [("base", 5, True), ("base", 7, False), ("run", 5, False), (None, 5, False)]
)
def test_iteration_belongs_to_load_only_if_the_run_began_there(load, iteration, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    write_identity(tmp_path / "run", new_identity(load_iteration=5))
    assert is_iteration_of_load(CheckpointConfig(save="run", load=load, iteration=iteration)) == expected


def data_config_for_examples(folder, **keys):
    records = [{"q": f"Q{number}", "a": f"A{number}"} for number in range(9)]
    flags = ["--prompt-field", "q", "--response-field", "a"]
    assert preprocess(write_jsonl(folder / "d.jsonl", records), folder / "d", *flags) == 0
    path = write_config(folder / "run", data_path=f"{folder / 'd'}_text_document", **keys)
    return resolve_run(settings_for("train", [str(path)])).config.data


@pytest.mark.parametrize(
    ("keys", "pack_impl", "masking"),
    [({}, "auto", True), ({"document_masking": False}, "auto", False), ({"pack_impl": "packed"}, "packed", False)],
    ids=str,
)
def test_the_users_value_wins_over_a_default_for_examples(keys, pack_impl, masking, tmp_path):
    data = data_config_for_examples(tmp_path, **keys)
    assert (data.pack_impl, data.document_masking) == (pack_impl, masking)


@pytest.mark.parametrize("pack_impl", ["Auto", "PACK_UNTIL_OVERFLOW"])
def test_examples_are_masked_whatever_the_letter_case_of_pack_impl(pack_impl, tmp_path):
    assert data_config_for_examples(tmp_path, pack_impl=pack_impl).document_masking
