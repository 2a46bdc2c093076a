"""What `strop plan` predicts with."""
