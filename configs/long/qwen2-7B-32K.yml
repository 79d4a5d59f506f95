# Continues Qwen2-7B at 32,768 tokens, laid out for one GPU, with offload to the host.
# Join it with a file of your own that names the data, `save`, the model in `load`, and `finetune: true`.

num_layers: 28
hidden_size: 3584
num_attention_heads: 28
num_kv_heads: 4
ffn_hidden_size: 18944
padded_vocab_size: 152064
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-6
no_weight_tying: true
use_bias_in_attn_output: false
use_bias_in_mlp: false
pos_emb: rotary
rotary_emb_base: 1000000
seq_length: 32768
max_position_embeddings: 32768

optimizer: {type: Adam, params: {lr: 2.0e-5, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 2.0e-6
lr_decay_style: cosine
warmup: 0.05
weight_decay: 0.1
train_iters: 1000
train_batch_size: 128
train_micro_batch_size_per_gpu: 1
precision: bfloat16

checkpoint_activations: true
mlp_tile_tokens: 8192
zero_optimization: {stage: 2, offload_optimizer: {device: cpu, pin_memory: false}}  # pinning rounds sizes up

eval_interval: 100
eval_iters: 1
eval_position_buckets: 8
log_interval: 1
checkpoint_factor: 100
checkpoint_in_background: false  # it would hold a second copy of the optimizer state on the host
