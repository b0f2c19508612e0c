"""One shard's rows in order: which are held, which follow which, and who must wait."""
