# `modern` with what has measured better. That preset stays as it is, so that its runs resume.
extends: modern
use_qk_layernorm: true
wsd_decay_fraction: 0.7
