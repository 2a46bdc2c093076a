# The planner's choice, first, beside other plans within the same memory: an 8B model in 24 GiB.
model: Qwen/Qwen3-8B
weights: nf4
seq_len: 2048
batch: 4
rank: 32
memory: 24GiB
untimed: 2
timed: 5
engine:
  - strop
  - strop:micro-batch=2:recompute=9:offload=none
  - strop:micro-batch=2:recompute=7:offload=embeddings
  - strop:micro-batch=2:recompute=5:offload=embeddings
  - strop:micro-batch=2:recompute=6:offload=all
  - strop:micro-batch=4:recompute=24:offload=none
