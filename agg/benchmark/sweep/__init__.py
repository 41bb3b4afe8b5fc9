"""The driver that takes a job to a results file."""
