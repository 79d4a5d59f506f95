"""Revisions on the hub, and what an export says of where it came from."""

import pytest
import torch
from huggingface_hub import ModelCard

from megatron.checkpoint import open_model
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
def test_a_card_is_renewed_until_it_is_edited(source, tmp_path, capsys, encoding):
    card = tmp_path / "hf" / "README.md"
    export(source, card.parent)
    (source / "README.md").write_text("---\r\nlicense: mit\r\n---\r\n", encoding)
    export(source, card.parent)
    assert ModelCard.load(card).data.license == "mit"
    card.write_text(edited := card.read_text().replace("exported", "made with love and exported"))
    export(source, card.parent)
    assert card.read_text() == edited and "stays as it is" in capsys.readouterr().err
