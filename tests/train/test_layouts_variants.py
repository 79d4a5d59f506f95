"""The variants of attention and norms in each layout, against one process."""

import pytest

from tests.support.layouts import COMMON, Matrix, layout_keys

# A norm after a branch whose result is almost zero makes gradients too large for the bounds, which are absolute.
RMS = {"norm": "rmsnorm", "use_qk_layernorm": True, "num_kv_heads": 2, "init_method_std": 0.3}
LONGROPE = {"rope_type": "longrope", "factor": 2, "short_factor": [1, 2], "long_factor": [3, 4]}
MODELS = {
    "gemma": {
        **RMS,
        "activation": "geglu_tanh",
        "norm_placement": "both",
        "zero_centered_gains": True,
        "scale_embeddings": True,
        "sliding_window_width": 11,
        "sliding_window_layers": [True, False],
        "sliding_rotary_emb_base": 50,
        "attention_scale": 0.5,
        "attention_softcap": 2,
        "logit_softcap": 1,
    },
    "olmo": {
        **RMS,
        "qk_norm_across_heads": True,
        "norm_placement": "after",
        "attention_output_gate": True,
        "rotary_layers": [True, False],
    },
    "latent": {
        "latent_kv_rank": 12,
        "latent_query_rank": 20,
        "latent_value_head_dim": 6,
        "rotary_pct": 0.5,
        "rope_scaling": LONGROPE,
        "document_masking": True,
    },
    "rpe": {"pos_emb": "rpe", "rpe_num_buckets": 8, "rpe_max_distance": 20},
    "local": {
        "pos_emb": "sinusoidal",
        "attention_config": ["local", "global"],
        "sparsity_config": {"block": 3},
        "document_masking": True,
    },
}
USUAL = ["olmo-tp2-sp", "latent-tp2", "rpe-cp2"]
TWO = ["tp2", "tp2-sp", "pp2", "cp2", "zero2", "zero3", "tp2-sp-recompute", "selective-bf16"]
EXTENDED = [
    case
    for case in (f"{model}-{layout}" for model in MODELS for layout in TWO)
    if case not in (*USUAL, "rpe-pp2")  # the last is refused
]
COMPILED = ["gemma-compiled-selective", "olmo-tp2-sp-compiled", "latent-tp2-compiled", "rpe-compiled"]


class VariantMatrix(Matrix):
    def keys(self, case):
        model, _, layouts = case.partition("-")
        return {**COMMON, **self.data, **MODELS[model], **layout_keys(layouts)}


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(USUAL, id="usual"),
        pytest.param(EXTENDED, id="extended", marks=pytest.mark.extended),
        pytest.param(COMPILED, id="compiled", marks=[pytest.mark.extended, pytest.mark.compiled]),
    ],
)
def test_a_layout_trains_a_variant_as_one_process_does(cases, tmp_path, subtests):
    matrix = VariantMatrix(tmp_path)
    matrix.run(2, cases)
    for case in cases:
        with subtests.test(case):
            matrix.check(2, case)
