"""A trained model is extended with one key, trained on, exported and sampled."""

import torch

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.run.cli import main
from tests.support.runs import train, train_status


def test_a_model_extended_with_yarn_is_the_same_in_transformers(tmp_path, capsys):
    import transformers

    keys = {"rotary_pct": 0.5, "train_batch_size": 2, "train_iters": 3, "init_method_std": 0.2}
    base = train(tmp_path / "base", **keys, eval_tasks=["piqa"])
    assert "ignored (not used by `deepy train`): eval_tasks" in capsys.readouterr().err
    keys |= {"load": base, "finetune": True, "seq_length": 128, "max_position_embeddings": None}
    run = train(tmp_path / "run", **keys, rope_scaling={"rope_type": "yarn", "factor": 4})
    assert main(["export", "--input_dir", str(run), "--output_dir", str(tmp_path / "hf")]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert exported.config.max_position_embeddings == 128
    assert exported.config.rope_parameters["original_max_position_embeddings"] == 32

    prompt = "It is a truth universally acknowledged, that a single man in possession of a good fortune"
    tokens = torch.tensor([list(prompt.encode())])
    torch.testing.assert_close(exported(tokens).logits, load_model(open_model(run))(tokens), atol=1e-4, rtol=0)
    continued = exported.generate(tokens, max_new_tokens=12, do_sample=False)
    capsys.readouterr()
    assert main(["generate", "--model", str(run), "--prompt", prompt, "--set", "maximum_tokens=12"]) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").decode(continued[0]) in capsys.readouterr().out

    keys |= {"load": tmp_path / "hf", "seq_length": 256}
    assert train_status(tmp_path / "again", **keys, rope_scaling={"rope_type": "yarn", "factor": 2}) == 1
    assert "write `factor: 8`" in capsys.readouterr().err
