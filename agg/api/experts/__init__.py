"""A layer of experts, divided among the ranks."""
