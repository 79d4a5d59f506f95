# The `tiny` preset with 2 of 8 experts in place of each MLP. A token passes through as many weights as there.
num_layers: 2
hidden_size: 128
num_attention_heads: 4
moe_num_experts: 8
moe_top_k: 2
moe_ffn_hidden_size: 176
moe_router_type: topk
moe_renormalize: true
moe_loss_coeff: 0.02
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
pos_emb: rotary
use_bias_in_attn_linear: false
use_bias_in_mlp: false
no_weight_tying: true
init_method: small_init
seq_length: 128
max_position_embeddings: 128

data_path: preset:sample/austen.txt
text_split: blank-line
split: 94, 5, 1
tokenizer_type: HFTokenizer
vocab_file: preset:sample/tokenizer.json
num_workers: 1

optimizer: {type: Adam, params: {lr: 3.0e-3, betas: [0.9, 0.95]}}
lr_decay_style: wsd
warmup: 0.05
min_lr: 3.0e-4
train_iters: 600
train_micro_batch_size_per_gpu: 4

log_interval: 50
eval_at_start: true
eval_interval: 250
eval_iters: 16
save: runs/tiny-moe
checkpoint_factor: 200
