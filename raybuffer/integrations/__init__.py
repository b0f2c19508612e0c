"""Adapters for outside libraries: one module each, loaded only when it is imported."""
