"""What runs in the process that uses a handle. A shard that leads a read runs it too."""
