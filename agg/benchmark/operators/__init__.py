"""A trial per operator, and the baselines that they time."""
