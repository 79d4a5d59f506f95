# Pythia-12B: its shape and its 300B-token schedule, in bfloat16.
# The released model of this size was initialised otherwise; this is the method of the smaller ones.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 36
hidden_size: 5120
num_attention_heads: 40
padded_vocab_size: 50688
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
no_weight_tying: true
init_method: small_init
output_layer_init_method: wang_init

optimizer: {type: Adam, params: {lr: 1.2e-4, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 1.2e-5
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.1
train_iters: 143000
train_batch_size: 1024
train_micro_batch_size_per_gpu: 8
precision: bfloat16

model_parallel_size: 4
sequence_parallel: true
checkpoint_activations: true

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
