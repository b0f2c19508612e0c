"""The buffer on Ray actors, and the clients that talk to it."""
