"""A whole layer of experts."""
