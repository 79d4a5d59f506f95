# GPT-NeoX-20B: its shape, schedule and layout (96 GPUs, 8 to a replica), in bfloat16.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 44
hidden_size: 6144
num_attention_heads: 64
padded_vocab_size: 50432
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
rotary_pct: 0.25
gpt_j_residual: true
no_weight_tying: true
bias_gelu_fusion: true  # tanh GELU
init_method: small_init
output_layer_init_method: wang_init

optimizer: {type: Adam, params: {lr: 9.7e-5, betas: [0.9, 0.95], eps: 1.0e-8}}
min_lr: 9.7e-6
lr_decay_style: cosine
warmup: 0.01
weight_decay: 0.01
train_iters: 150000
train_batch_size: 1536
train_micro_batch_size_per_gpu: 4
precision: bfloat16

model_parallel_size: 2
pipe_parallel_size: 4
checkpoint_activations: true

eval_interval: 1000
eval_iters: 10
log_interval: 10
checkpoint_factor: 1000
