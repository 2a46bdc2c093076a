# The planner's choice, first, beside other plans within the same memory: Gemma in 16 GiB.
model: google/gemma-4-E2B-it
weights: nf4
seq_len: 2048
batch: 8
memory: 16GiB
untimed: 2
timed: 5
engine:
  - strop
  - strop:micro-batch=1:recompute=none:offload=none
  - strop:micro-batch=2:recompute=none:offload=embeddings
  - strop:micro-batch=2:recompute=14:offload=none
  - strop:micro-batch=4:recompute=20:offload=embeddings
