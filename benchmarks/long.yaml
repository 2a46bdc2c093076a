# One row of 100,000 tokens on an 8B model, within 24 GiB. A step takes most of a minute on an H100.
model: Qwen/Qwen3-8B
weights: nf4
seq_len: 100000
batch: 1
rank: 32
memory: 24GiB
untimed: 1
timed: 1
