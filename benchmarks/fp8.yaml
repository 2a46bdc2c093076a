# Held-out loss after 200 steps in FP8 and in bf16. For `strop compare`.
# MODEL: the run of pretrain.yaml. DATA: 1,000 rows of Stanford Alpaca, less the last 60. --eval-data: those 60.
template: alpaca
max_rows: 940
seq_len: 256
batch: 16
steps: 200
lr: 1e-3
sweep: weights=bf16,fp8
seeds: 3
