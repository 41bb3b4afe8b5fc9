"""What --model names: a preset, a config.json, a folder with one, or a model on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from agg.benchmark.plan.models.hf_config import read_config
from agg.benchmark.plan.models.transformer import Experts, Latent, Model
from agg.config.names import choose
from agg.errors import BadInput, first_line

PRESETS = {
    model.name: model
    for model in (
        Model("llama3-8b", 4096, 14336, heads=32, kv_heads=8, blocks=32),
        Model("llama3-70b", 8192, 28672, heads=64, kv_heads=8, blocks=80),
        Model("llama3-405b", 16384, 53248, heads=128, kv_heads=8, blocks=126),
        Model("gpt3-175b", 12288, 49152, heads=96, kv_heads=96, blocks=96, gated=False),
        Model("mixtral-8x7b", 4096, None, heads=32, kv_heads=8, blocks=32, experts=Experts(8, 2, 14336, 0, 32)),
        Model("qwen3-235b-a22b", 4096, None, heads=64, kv_heads=4, blocks=94, experts=Experts(128, 8, 1536, 0, 94)),
        Model(
            "deepseek-v3", 7168, 18432, heads=128, kv_heads=128, blocks=61,
            latent=Latent(1536, 512, 128, 64), experts=Experts(256, 8, 2048, 2048, 58),
        ),
    )
}  # fmt: skip
_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII)


def is_preset(text: str) -> bool:
    return text.strip().lower() in PRESETS


def load_model(text: str) -> Model:
    if not is_preset(text) and os.path.exists(text):
        return read_config(Path(text, _CONFIG) if os.path.isdir(text) else Path(text))
    if _HUB_ID.fullmatch(hub_id := text.strip()):
        return read_config(_download_config(hub_id), hub_id)
    try:
        return PRESETS[choose("model", text, PRESETS)]
    except BadInput as error:
        raise BadInput(
            f"{error} Or give a Hugging Face id such as Qwen/Qwen3-8B, or a config.json on this machine."
        ) from None


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(hub_id, _CONFIG))
    except Exception as error:  # the library passes on its HTTP client's errors, whose classes vary by version
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise BadInput(
            f"{hub_id} is no path on this machine, and Hugging Face did not give its {_CONFIG}: {cause}. "
            "Check the id, run hf auth login for a gated model, or name a downloaded config."
        ) from None
