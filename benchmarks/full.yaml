# Every weight of a small model, on full rows: 16,384 tokens a step.
model: Qwen/Qwen3-0.6B
method: full
seq_len: 2048
batch: 8
lr: 2e-5
weight_decay: 0.1
untimed: 2
engine:
  - strop
  - strop:weights=fp8
  - unsloth:micro-batch=8
  - liger:micro-batch=8:compile=on
  - liger:micro-batch=8:compile=on:master=fp32
