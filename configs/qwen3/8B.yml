# Qwen3-8B's shape.
# The training settings are a starting point, not the original run's.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 36
hidden_size: 4096
num_attention_heads: 32
num_kv_heads: 8
head_dim: 128
ffn_hidden_size: 12288
padded_vocab_size: 151936
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-6
use_qk_layernorm: true
no_weight_tying: true
use_bias_in_attn_linear: false
use_bias_in_mlp: false
pos_emb: rotary
rotary_emb_base: 1000000
seq_length: 4096
max_position_embeddings: 32768

optimizer: {type: Adam, params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
train_iters: 100000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 2
precision: bfloat16

checkpoint_activations: true

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
