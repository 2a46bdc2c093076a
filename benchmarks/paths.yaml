# The job of small.yaml, with one of strop's means taken away at a time.
model: Qwen/Qwen3-0.6B
seq_len: 2048
batch: 8
rank: 16
targets: attn+mlp
untimed: 2
engine:
  - strop
  - strop:recompute=1
  - strop:attention=triton
  - strop:attention=plain
  - strop:micro-batch=1
  - strop:micro-batch=1:offload=all
  - strop:eager=on
  - strop:dtype=fp16
