"""From a checkpoint to a model with adapters. Knows nothing of data."""
