# High ranks with dropout on 4-bit weights, at four shapes of step.
model: google/gemma-4-E2B-it
weights: nf4
dropout: 0.05
targets: attn+mlp
sweep:
  - rank=128,256
  - batch:seq-len=4:2048,8:2048,4:4096,2:8192
