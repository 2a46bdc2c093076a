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
  - strop:micro-batch=1:recompute=none:offload=none
  - strop:micro-batch=2:recompute=3:offload=none
  - strop:micro-batch=2:recompute=none:offload=embeddings
  - strop:micro-batch=4:recompute=21:offload=none
