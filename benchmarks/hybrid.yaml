# Delta-rule layers beside attention, on one full row a step.
model: Qwen/Qwen3.5-4B
seq_len: 4096
batch: 1
rank: 32
sweep:
  - targets=attn+mlp,all
engine:
  - strop
  - liger:compile=on
  - unsloth
