# Pythia-2.8B: its shape and its 300B-token schedule, in bfloat16.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 32
hidden_size: 2560
num_attention_heads: 32
padded_vocab_size: 50304
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
no_weight_tying: true
init_method: small_init
output_layer_init_method: wang_init

optimizer: {type: Adam, params: {lr: 1.6e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 1.6e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
train_iters: 143000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 4
precision: bfloat16

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
