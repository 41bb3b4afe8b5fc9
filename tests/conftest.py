import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import tests.startup.sitecustomize  # noqa: F401  for this process too
from agg.comm.topology import count_gpus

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


@pytest.fixture(autouse=True, scope="session")
def no_tuning_cache_of_the_users(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (os.environ["TRITON_INTERPRET"] != "0" or not count_gpus()):
        pytest.skip("needs a GPU, and scripts/gpu_check.sh to run it")
