"""How samples are chosen."""
