# Qwen2-57B-A14B's shape: 8 of 64 experts, and a shared one. Laid out for 32 GPUs of 80 GB, or more.
# The training settings are a starting point, not the original run's.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 28
hidden_size: 3584
num_attention_heads: 28
num_kv_heads: 4
padded_vocab_size: 151936
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-6
no_weight_tying: true
use_bias_in_attn_output: false
use_bias_in_mlp: false
pos_emb: rotary
rotary_emb_base: 1000000
seq_length: 4096
max_position_embeddings: 32768

moe_num_experts: 64
moe_top_k: 8
moe_ffn_hidden_size: 2560
moe_shared_ffn_hidden_size: 20480
moe_shared_expert_gate: true
moe_router_type: topk
# As strong as its `router_aux_loss_coef` of 0.001: that times 8 choices, over 28 layers.
moe_loss_coeff: 2.857e-4

optimizer: {type: Adam, params: {lr: 3.0e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 3.0e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
train_iters: 100000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 1
precision: bfloat16

moe_expert_parallel_size: 8
pipe_parallel_size: 4
checkpoint_activations: true

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
