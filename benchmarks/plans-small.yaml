# The planner's choice, first, beside other plans within the same memory: a small model in 8 GiB.
model: Qwen/Qwen3-1.7B
seq_len: 2048
batch: 8
memory: 8GiB
untimed: 2
timed: 5
engine:
  - strop
  - strop:micro-batch=1:recompute=none:offload=none
  - strop:micro-batch=2:recompute=17:offload=none
  - strop:micro-batch=2:recompute=16:offload=all
  - strop:micro-batch=4:recompute=24:offload=none
