"""Where a run's ranks live, and how they are started and ended."""
