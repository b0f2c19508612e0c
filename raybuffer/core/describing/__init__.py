"""What `describe()` works out: each shard surveys its rows, and the surveys are merged."""
