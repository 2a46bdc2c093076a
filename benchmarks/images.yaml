# Photos with short answers, as in a first epoch: the vision tower runs in every step.
# MODEL: what random_vlm.py writes. DATA: rows with one photo each, of about 350 x 400 pixels.
seq_len: 512
batch: 16
rank: 16
targets: attn+mlp
untimed: 6
engine:
  - strop
  - unsloth:micro-batch=16
  - unsloth:micro-batch=16:compile=off
  - liger:micro-batch=16
  - liger:micro-batch=16:compile=on
