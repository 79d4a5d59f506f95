# GPT-J-6B's shape.
# The training settings are a starting point, not the original run's.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 28
hidden_size: 4096
num_attention_heads: 16
padded_vocab_size: 50400
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
gpt_j_tied: true
no_weight_tying: true
use_bias_in_attn_linear: false
use_bias_in_head: true
bias_gelu_fusion: true  # tanh GELU

optimizer: {type: Adam, params: {lr: 1.2e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 1.2e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
train_iters: 350000
train_batch_size: 512
train_micro_batch_size_per_gpu: 8
precision: bfloat16

checkpoint_activations: true

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
