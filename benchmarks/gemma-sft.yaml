# Long conversations of mixed lengths on 4-bit weights, with loss on the answers. For `bench`, `train` and `plan` alike.
# DATA: a `messages` file, such as conversations.py writes.
model: google/gemma-4-E2B-it
weights: nf4
seq_len: 4096
batch: 32
rank: 16
targets: attn+mlp
dropout: 0.05
loss_on: assistant
lr: 2e-4
schedule: cosine
warmup: 50
betas: [0.9, 0.95]
weight_decay: 0.1
optimizer: adamw8bit
save_every: 100
keep: 2
untimed: 2
engine:
  - strop
  - liger:micro-batch=3:compile=on
