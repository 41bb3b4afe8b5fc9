import os

from hypothesis import HealthCheck, settings

# Triton chooses on import. scripts/gpu_check.sh sets this to 0, and the kernel's tests then run on the GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "agg",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("agg")
