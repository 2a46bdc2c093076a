# Pretraining for one epoch, to compare optimisers and FP8. For sweep.py. MODEL: qwen3_21m.json.
# DATA: what `strop tokenize --vocab 4096` makes of the GNU Collaborative International Dictionary of English, which is
# Debian's dict-gcide: 13 million tokens.
method: full
seq_len: 512
batch: 64
steps: 400
warmup: 20
betas: [0.9, 0.95]
weight_decay: 0.1
