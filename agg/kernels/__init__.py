"""Triton device code. TRITON_INTERPRET must be settled before anything here is imported."""
