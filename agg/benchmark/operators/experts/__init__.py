"""The trials of a mixture of experts, their baselines and their reference."""
