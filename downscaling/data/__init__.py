"""From paired datasets to batches of training patches."""
