"""Continues a prompt with a pretrained model, whole and then divided among the ranks, and compares the two.

    pip install '.[transformers]'
    torchrun --nproc-per-node 3 examples/chat_model.py

The model's key-value heads must divide among the ranks, and the default has 3. Without a GPU the kernels are
interpreted, which takes minutes for each token. So there the default is float32, which runs unfused.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import agg


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8, help="to add")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], default="float16" if on_gpu else "float32"
    )
    flags = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Start this with torchrun, as in: torchrun --nproc-per-node 3 {sys.argv[0]}")
    device = "cuda" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if has_own_gpu else "gloo")  # NCCL refuses ranks that share a GPU

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype).to(device)
    prompt = tokenizer(flags.prompt, return_tensors="pt").to(device)

    def continued() -> str:
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=flags.tokens, do_sample=False)[0])

    whole = continued()
    agg.parallelize(model, init_device_mesh(device, (dist.get_world_size(),)))
    divided = continued()

    verdict = "matches" if divided == whole else f"DIFFERS from {whole!r}"
    sys.stdout.write(f"rank {dist.get_rank()} {verdict}: {divided!r}\n")
    dist.destroy_process_group()
    return int(divided != whole)


if __name__ == "__main__":
    sys.exit(main())
