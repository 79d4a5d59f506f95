"""A model spread over several devices gives what it gives on one. Here each of them is the CPU."""

import json

import pyarrow.parquet as pq
import pytest

from megatron.run.cli import main
from tests.support.hf_models import native_checkpoint, word_tokenizer


@pytest.mark.parametrize("keys", [{"pos_emb": "learned"}, {"attention_config": ["mamba", "global", "gated_delta_net"]}])
def test_generation_and_scores_are_the_same(tmp_path, keys, capsys):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"), num_layers=3, **keys)
    (texts := tmp_path / "texts.jsonl").write_text('{"text": "w5 w6 w7"}\n{"text": "w8 w9"}\n')

    def results(devices):
        samples, scores = tmp_path / f"{devices}.jsonl", tmp_path / f"scores{devices}"
        model = ["--model", str(tmp_path / "run"), "--devices", str(devices)]
        prompts = ["--prompt", "w5 w6 w7", "--prompt", "w9", "--set", f"sample_output_file={samples}"]
        assert main(["generate", *model, *prompts, "--set", "maximum_tokens=8"]) == 0
        assert main(["score", *model, "--input", str(texts), "--output", str(scores)]) == 0
        return [json.loads(line)["text"] for line in samples.open()], pq.read_table(scores).to_pylist()

    assert results(3) == (alone := results(1)) and all(alone[0])
    assert main(["generate", "--model", str(tmp_path / "run"), "--devices", "4", "--prompt", "w5"]) == 1
    assert "the model's 3 blocks" in capsys.readouterr().err
