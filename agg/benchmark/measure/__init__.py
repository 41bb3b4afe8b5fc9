"""Checking, timing and the state of the machine."""
