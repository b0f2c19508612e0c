"""The buffer itself. It uses no Ray, starts no thread and never waits."""
