"""From chosen samples to batches."""
