"""The operators as a model calls them. Their public names are in `agg`."""
