"""A row's bytes: where each field lies, and how users' values get there."""
