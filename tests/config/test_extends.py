"""A config file that extends others."""

import pytest

from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.messages import UserError


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def build(*names, overrides=(), **files):
        for name, text in files.items():
            (path := tmp_path / f"{name.replace('__', '/')}.yml").parent.mkdir(exist_ok=True)
            path.write_text(text)
        return build_config(read_settings(names, None, overrides))[0]

    return build


def test_the_nearest_file_wins_and_blocks_are_merged(config):
    files = {
        "exp__base": "extends: tiny\nseed: 1\nweight_decay: 0.3\noptimizer: {params: {eps: 1.0e-6}}",
        "exp__other": "weight_decay: 0.4",
        "exp__mine": "extends: [base.yml, other]\nseed: 2\nsave: null\noptimizer: {params: {lr: 0.5}}",
    }
    found = config("exp/mine", "more", overrides=["num_layers=3"], more="hidden_size: 64", **files)
    params = found.optimizer.optimizer.params
    assert (params.lr, params.eps, params.betas, found.optimizer.weight_decay) == (0.5, 1e-6, (0.9, 0.95), 0.4)
    assert (found.training.seed, found.model.num_layers, found.model.hidden_size) == (2, 3, 64)
    assert found.checkpoint.save is None


def test_a_key_replaces_its_rivals_and_its_other_names(config):
    base = "extends: tiny\nfp16: {enabled: true}\nclip_grad: 0.5"
    mine = "lr: 0.25\ntrain_tokens: 1.5B\nwarmup_iters: 7\nprecision: bf16\ntrain_data_paths: [a]\ngradient_clipping: 2"
    found = config("mine", base=base, mine=f"extends: base\n{mine}")
    assert (found.training.train_iters, found.training.train_tokens) == (None, 1_500_000_000)
    assert (found.optimizer.optimizer.params.lr, found.optimizer.gradient_clipping) == (0.25, 2)
    assert (found.schedule.warmup_iters, found.compute.precision, found.data.data_path) == (7, "bfloat16", None)


def test_a_file_extends_the_preset_of_its_own_name(config):
    assert config("tiny", tiny="extends: tiny\nseed: 5").model.hidden_size == 128


@pytest.mark.parametrize(
    ("names", "files", "message"),
    [
        (["a"], {"a": "extends: b", "b": "seed: 1\nextends: a"}, "b.yml:2: .* leads back here"),
        (["a"], {"a": "seed: 1\nextends: gone"}, "a.yml:2: `extends`: there is no config file"),
        (["a"], {"a": "extends: {b: 1}"}, "takes a file or a preset"),
        (["a", "tiny"], {"a": "extends: tiny"}, "another named file extends it"),
        (["a"], {"a": "extends: b", "b": "extends: tiny\nseed: x"}, "b.yml:2: `seed`"),
        (["a"], {"a": "extends: tiny\ntrain_iters: 5\ntrain_tokens: 5"}, "exclude each other"),
        (["f0"], {f"f{n}": f"extends: f{n + 1}" for n in range(30)}, "16 deep"),
    ],
)
def test_mistakes_are_named(config, names, files, message):
    with pytest.raises(UserError, match=message):
        config(*names, **files)
