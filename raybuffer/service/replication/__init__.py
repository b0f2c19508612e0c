"""A second copy of each shard, on another node: the same bytes, which a shard can recover from."""
