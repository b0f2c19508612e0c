"""From a writer's steps to chunks, and from chunks to shards."""
