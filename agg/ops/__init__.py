"""Callable operators, their workspace and their baselines."""
