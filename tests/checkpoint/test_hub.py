"""Models and tokenizers that are named by hub id, from a hub that fails and changes."""

import json

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from megatron.checkpoint.opening import open_model
from megatron.messages import UserError
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.hf_models import assert_same_tensors, edit_json, export, random_model, tensors_in, word_tokenizer
from tests.support.mock_hub import NAME, serving

SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = word_tokenizer(tmp_path_factory.mktemp("published"))
    random_model("llama").save_pretrained(folder, max_shard_size="130KB")
    edit_json(folder / "generation_config.json", eos_token_id=[3, 7])
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.push(published)
        yield hub


def contents(folder):
    """Without the model card, which names the folder and the source."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("/generation_config.json", 429),
        ("/tokenizer.json", 503),
        ("/tokenizer_config.json", 500),
        ("/chat_template.jinja", 429),
        ("/tool_use.jinja", 502),
        ("/model.safetensors.index.json", 504),
        (SHARD, 429),
        ("", 429),
    ],
)
def test_a_busy_hub_is_not_taken_for_a_missing_file(end, status, hub, published, tmp_path, refused):
    hub.failing = {end: status}
    message = refused("export", "--model", NAME, "--output_dir", "out")
    assert f"status {status}" in message and "Try again" in message
    # Nor does the part that is now in the cache pass for the whole.
    hub.failing = {"": status}
    assert f"status {status}" in refused("export", "--model", NAME, "--output_dir", "out")
    assert not (tmp_path / "out").exists()
    hub.failing = {}
    assert contents(export(NAME, tmp_path / "out")) == contents(export(published, tmp_path / "local"))


def test_a_push_between_two_files_changes_nothing(hub, published, tmp_path):
    other = word_tokenizer(tmp_path / "other", 50)
    model = random_model("llama")
    for parameter in model.parameters():
        parameter.data += 1
    model.save_pretrained(other, max_shard_size="130KB")
    hub.on_request = lambda path: path.endswith("/config.json") and hub.push(other)
    out = export(NAME, tmp_path / "out")
    assert len(hub.commits) > 1 and any(path.endswith(SHARD) for path in hub.requests)
    assert_same_tensors(tensors_in(out), tensors_in(published))
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [3, 7]
    assert open_model(out).tokenizer().vocab_size == 96
    assert_same_tensors(tensors_in(export(NAME, tmp_path / "later")), tensors_in(other))


def test_a_tokenizer_by_hub_id_is_whole_and_of_one_commit(hub, tmp_path):
    hf_hub_download(NAME, "tokenizer.json")  # as another program leaves the cache
    for failing in ({"": 429}, {"/tokenizer_config.json": 503}, {"/chat_template.jinja": 429}):
        hub.failing = failing
        with pytest.raises(UserError, match=r"status (429|503)"):
            from_pretrained(NAME)
    hub.failing = {}
    hub.on_request = lambda path: "/resolve/" in path and hub.push(word_tokenizer(tmp_path / "other", 50))
    tokenizer = from_pretrained(NAME)
    assert (tokenizer.vocab_size, tokenizer.chat_template) == (96, "plain")
    assert tokenizer.extras.templates == {"tool_use": "tools"}
    assert not any("safetensors" in path for path in hub.requests)


def test_a_whole_cache_serves_without_the_hub(hub, tmp_path, monkeypatch):
    expected = contents(export(NAME, tmp_path / "online"))
    hub.failing = {"": 503}
    assert contents(export(NAME, tmp_path / "down")) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(export(NAME, tmp_path / "offline")) == expected


def test_offline_a_cache_of_another_program_is_used_with_a_note(hub, monkeypatch, capsys):
    hf_hub_download(NAME, "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert from_pretrained(NAME).vocab_size == 96
    assert "only the files that are in the cache" in capsys.readouterr().err


def test_offline_a_file_that_was_never_fetched_is_named(hub, tmp_path, monkeypatch, capsys):
    snapshot_download(NAME, ignore_patterns=["generation_config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    export(NAME, tmp_path / "out")
    assert "does without generation_config.json" in capsys.readouterr().err


def test_offline_a_tokenizer_does_not_go_without_its_template(hub, monkeypatch):
    snapshot_download(NAME, ignore_patterns=["*.jinja"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="once without HF_HUB_OFFLINE"):
        from_pretrained(NAME)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert from_pretrained(NAME).chat_template


def test_a_mistyped_path_is_not_taken_to_the_hub(hub, published, tmp_path):
    (tmp_path / "model").symlink_to(published)
    for name in ("model/typo", "./typo", "/no/where", "a/b/c", "run/global_step5", "checkpoints", "typo/"):
        with pytest.raises(UserError, match="does not exist"):
            open_model(name)
    with pytest.raises(UserError, match="holds no model"):
        open_model(".")
    with pytest.raises(UserError, match="Remove `iteration`"):
        open_model("model", 5)
    assert not hub.requests
    assert open_model(NAME).origin.commit == hub.newest
    assert not any("safetensors" in path for path in hub.requests)
    with pytest.raises(UserError, match="Check the name"):
        open_model("someone/else")
