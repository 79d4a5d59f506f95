# The `tiny` preset with gated delta nets in place of attention.
num_layers: 2
hidden_size: 128
num_attention_heads: 4
attention_config: [gated_delta_net]
ffn_hidden_size: 352
activation: swiglu
norm: rmsnorm
rms_norm_epsilon: 1.0e-5
zero_centered_gains: true  # as in Qwen3.5, to which it exports
pos_emb: none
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
save: runs/tiny-delta
checkpoint_factor: 200
