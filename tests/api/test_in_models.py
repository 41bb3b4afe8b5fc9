"""The operators among the rest of PyTorch, on CPU ranks and on ranks of one GPU. The checks are in workers/."""

import pytest

from tests.commands import run, torchrun

LLAMA, STATE = "transformers.models.llama.modeling_llama", "torch.distributed.checkpoint.state_dict"
IMPORTS = {
    "two_ranks": ["torch._inductor.compile_fx", STATE],
    "four_ranks": [LLAMA, "transformers.models.mixtral.modeling_mixtral", STATE],
    "customised_blocks": [LLAMA],
}
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "TESTS_INTERPRETED_SMS": "4"}


@pytest.mark.slow
@pytest.mark.parametrize("variables", [ON_THE_CPU, pytest.param({}, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("worker", "ranks", "checks"), [("two_ranks", 2, 29), ("four_ranks", 4, 12), ("customised_blocks", 2, 4)]
)
def test_every_check_of_the_worker_passes(tmp_path, worker, ranks, checks, variables):
    command = [*torchrun(ranks), "-m", f"tests.api.workers.{worker}", tmp_path]
    done = run(command, tmp_path, imports=IMPORTS[worker], GLOO_SOCKET_IFNAME="lo", **variables)
    assert (done.returncode, done.stdout.count(" passed")) == (0, checks), done.stdout + done.stderr
