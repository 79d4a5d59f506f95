# A Llama-style model of about 100M weights plus embeddings, trained with Muon and a warmup-stable-decay schedule.
# Join it with a file of your own that names the data, the tokenizer and `save`.

num_layers: 16
hidden_size: 768
num_attention_heads: 12
num_kv_heads: 4
ffn_hidden_size: 2048
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
pos_emb: rotary
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
init_method: small_init
seq_length: 2048
max_position_embeddings: 2048

optimizer: {type: Muon, params: {lr: 2.0e-3, betas: [0.9, 0.95]}}
lr_decay_style: wsd
warmup: 0.02
weight_decay: 0.1
train_iters: 10000  # 5.2B tokens
train_batch_size: 256
train_micro_batch_size_per_gpu: 16
precision: bfloat16

eval_interval: 500
eval_iters: 4
log_interval: 10
checkpoint_factor: 500
