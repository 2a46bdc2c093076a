"""Each operation as plain PyTorch, which defines it and runs anywhere, beside its Triton form."""
