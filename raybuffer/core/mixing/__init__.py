"""Batches that take a fixed share of their samples from each of several buffers."""
