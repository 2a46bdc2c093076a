"""From files to packed rows of tokens. Knows nothing of models."""
