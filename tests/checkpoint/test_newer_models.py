"""A checkpoint from a later release opens only if this one computes the same function."""

import pytest

from megatron.checkpoint.format import MANIFEST, read_manifest
from megatron.checkpoint.opening import open_model
from megatron.messages import UserError
from tests.support.hf_models import native_checkpoint


def rewritten(run, keys, needs=()):
    native_checkpoint(run, pos_emb="rotary", hidden_dropout=0.1)
    folder = run / "global_step1"
    manifest = read_manifest(folder)
    assert "pos_emb" in manifest.needs and not {"norm", "hidden_dropout", "seed"} & set(manifest.needs)
    later = manifest.model_copy(update={"config": manifest.config | keys, "needs": (*manifest.needs, *needs)})
    (folder / MANIFEST).write_text(later.to_json())
    return run


def test_an_unknown_key_that_the_model_does_not_need_is_ignored(tmp_path):
    assert open_model(rewritten(tmp_path, {"logit_cap": None, "log_more": True})).config.pos_emb == "rotary"


@pytest.mark.parametrize("keys", [{"logit_cap": 30}, {"norm": "newnorm"}])
def test_a_model_that_needs_an_unknown_key_or_value_is_refused(keys, tmp_path):
    with pytest.raises(UserError, match=f"needs `{next(iter(keys))}: .*Upgrade Deepy"):
        open_model(rewritten(tmp_path, keys, needs=keys))
