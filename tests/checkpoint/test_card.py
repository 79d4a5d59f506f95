"""Revisions on the hub, and what an export says of where it came from."""

import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from megatron.checkpoint.opening import open_model
from megatron.run.cli import main
from tests.support.hf_models import export, random_model, word_tokenizer
from tests.support.mock_hub import NAME, serving
from tests.support.runs import AUSTEN, metric, train

HEAD = "---\nlicense: other\nlicense_name: own-terms\nlanguage: [en]\n---\n# Hello\n"
ITS_OWN = dict.fromkeys(("hidden_size", "max_position_embeddings", "tokenizer_type"))


@pytest.fixture
def source(tmp_path):
    random_model("llama").save_pretrained(folder := word_tokenizer(tmp_path / "source"))
    (folder / "README.md").write_text(HEAD)
    (folder / "LICENSE.txt").write_text("Be kind.")
    return folder


def test_a_run_from_a_revision_is_published_with_its_history(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "<b>`|.txt").write_bytes(AUSTEN.read_bytes()[:50_000])
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.push(source, "step7")
        first = hub.newest
        random_model("llama", hidden_size=64).save_pretrained(source)
        hub.push(source)
        assert open_model(NAME).config.hidden_size == 64
        torch.testing.assert_close(*(open_model(f"{NAME}@{at}").read("embed.weight") for at in ("step7", first)))
        run = train(tmp_path / "run", **ITS_OWN, load=f"{NAME}@step7", train_iters=2, data_path=data)
    export(run, tmp_path / "hf")
    card = ModelCard.load(tmp_path / "hf" / "README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == (NAME, "other", "own-terms")
    for fact in (f"{NAME}@{first}", "`<b>  .txt` | 768 |", f"`valid/loss` | {metric(run, 'valid/loss')[2]:.4f}"):
        assert fact in card.text
    assert str(tmp_path) not in card.text and (tmp_path / "hf" / "LICENSE.txt").read_text() == "Be kind."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_is_rewritten_until_it_is_edited(source, tmp_path, capsys, encoding):
    card = tmp_path / "hf" / "README.md"
    export(source, card.parent)
    (source / "README.md").write_text("---\r\nlicense: mit\r\n---\r\n", encoding)
    export(source, card.parent)
    assert ModelCard.load(card).data.license == "mit"
    card.write_text(edited := card.read_text().replace("exported", "made with love and exported"))
    export(source, card.parent)
    assert card.read_text() == edited and "stays as it is" in capsys.readouterr().err


def test_the_card_lists_every_stage_through_resumes_averages_and_exports(source, tmp_path):
    def stage(name, load, steps, **keys):
        (data := tmp_path / f"{name}.txt").write_bytes(AUSTEN.read_bytes()[:20_000])
        keys |= {"load": load, "finetune": True, "train_iters": steps, "data_path": data, "eval_iters": 0}
        return train(tmp_path / name, **ITS_OWN, **keys, verify_fast_paths=False)

    first = stage("first", source, 1)
    stage("second", first, 3, exit_interval=2)
    shutil.rmtree(first)
    second = stage("second", first, 3)
    assert main(["average", str(second / "global_step2"), str(second), "--output", str(tmp_path / "mean")]) == 0
    third = stage("third", export(tmp_path / "mean", tmp_path / "published"), 2)
    text = ModelCard.load(export(third, tmp_path / "hf") / "README.md").text
    assert re.findall(r"(\d) steps", text) == ["1", "3", "2"]
    assert re.findall(r"`(\w+).txt` \| ([\d,]+)", text) == [("first", "384"), ("second", "1,152"), ("third", "768")]
    assert "comes from `published`" in text and "began from the weights of `source`" in text


def test_an_adapter_s_card_names_its_own_base_and_passes_on_its_history(source, tmp_path, monkeypatch):
    (data := tmp_path / "a.txt").write_bytes(AUSTEN.read_bytes()[:20_000])
    keys = ITS_OWN | {"finetune": True, "lora_rank": 2, "data_path": data, "eval_iters": 0, "verify_fast_paths": False}
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.push(source)
        first = export(train(tmp_path / "one", **keys, load=NAME, train_iters=1), tmp_path / "first", "--adapter")
        second = export(train(tmp_path / "two", **keys, load=first, train_iters=2), tmp_path / "second", "--adapter")
    cards = [ModelCard.load(folder / "README.md") for folder in (first, second, second / "base")]
    assert [card.data.base_model for card in cards] == [NAME, None, NAME]
    assert [re.findall(r"(\d) steps", card.text) for card in cards] == [["1"], ["1", "2"], ["1"]]


@pytest.mark.parametrize("stages", ["7", "[{steps: many}]", "[[]]"])
def test_a_malformed_history_in_a_card_is_ignored(stages, source, tmp_path):
    (source / "README.md").write_text(f"---\nlicense: mit\ndeepy_stages: {stages}\n---\n")
    card = ModelCard.load(export(source, tmp_path / "hf") / "README.md")
    assert card.data.license == "mit" and "Training" not in card.text
