"""Implementations that are not agg's code, plug-ins and PyTorch's own, which may fail without ending a sweep."""
