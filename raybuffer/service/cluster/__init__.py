"""Starting, placing and ending a service on Ray."""
