# OLMoE-1B-7B's shape: each token goes to 8 of 64 experts.
# The training settings are a starting point, not the original run's.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 16
hidden_size: 2048
num_attention_heads: 16
padded_vocab_size: 50304
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
use_qk_layernorm: true
qk_norm_across_heads: true
no_weight_tying: true
use_bias_in_attn_linear: false
pos_emb: rotary
seq_length: 4096
max_position_embeddings: 4096

moe_num_experts: 64
moe_top_k: 8
moe_ffn_hidden_size: 1024
moe_router_type: topk
# 0.01 and 0.001 on the mean over 16 layers. Deepy adds the layers' losses up.
moe_loss_coeff: 6.25e-4
moe_z_loss_coeff: 6.25e-5

optimizer: {type: Adam, params: {lr: 4.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 4.0e-5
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
