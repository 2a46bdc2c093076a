# DPO with long prompts and short answers, the reference's forward pass included. DATA: 400 pairs of answers from
# Fine-Grained RLHF's question answering. A peer's micro-batch of 8 holds about four pairs, and one of 32 the whole step.
model: Qwen/Qwen3-1.7B
objective: dpo
seq_len: 2048
batch: 16
rank: 16
engine:
  - strop
  - strop:share=none
  - unsloth:micro-batch=4
  - unsloth:micro-batch=8
  - unsloth:micro-batch=8:compile=off
  - liger:micro-batch=4
  - liger:micro-batch=4:compile=on
  - liger:micro-batch=8:compile=on
  - hf:micro-batch=4
  - hf:micro-batch=4:compile=on
  - hf:micro-batch=8:compile=on
