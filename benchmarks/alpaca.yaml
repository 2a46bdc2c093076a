# Small steps of short examples, where the host is the bottleneck. DATA: 1,000 rows of Stanford Alpaca.
# This is a plain job, so that `train`, `bench` and `compare` all take it.
model: TinyLlama/TinyLlama_v1.1
template: alpaca
loss_on: all
seq_len: 512
batch: 16
epochs: 1
rank: 16
targets: attn
lr: 2e-4
schedule: constant
warmup: 0
weight_decay: 0.01
clip: 1
