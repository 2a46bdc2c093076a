# Small models with a large vocabulary, on full rows: 16,384 tokens a step. Qwen3 1.7B runs the same recipe.
model: Qwen/Qwen3-0.6B
seq_len: 2048
batch: 8
rank: 16
targets: attn+mlp
untimed: 2
engine:
  - strop
  - unsloth:micro-batch=8
  - liger:micro-batch=8:compile=on
