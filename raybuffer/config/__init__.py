"""A buffer and its placement, described in a YAML file. Importing this loads no Ray."""
