# An 8B model on full rows, where the matmuls are the bottleneck: 16,384 tokens a step.
model: Qwen/Qwen3-8B
seq_len: 4096
batch: 4
rank: 32
targets: attn+mlp
untimed: 2
engine:
  - strop
  - unsloth:micro-batch=2
  - liger:micro-batch=1:compile=on
  - liger:micro-batch=2:compile=on
  - strop:weights=fp8
  - unsloth:weights=fp8:micro-batch=2
  - liger:weights=fp8:micro-batch=1:compile=on
  - liger:weights=fp8:micro-batch=2:compile=on
  - strop:weights=nf4
  - strop:weights=figquant
  - unsloth:weights=nf4:micro-batch=2
