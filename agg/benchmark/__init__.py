"""The benchmark. Data runs plan → placement → measurement → record → report."""
