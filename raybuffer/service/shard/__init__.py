"""What runs in a shard's process."""
