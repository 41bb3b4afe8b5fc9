"""Symmetric memory, the ranks' bootstrap, the topology and deadlines for the host."""
