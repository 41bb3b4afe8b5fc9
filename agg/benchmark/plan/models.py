"""The GEMM shapes of a transformer's layer, from a preset or a Hugging Face config.json."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agg.config.names import choose
from agg.errors import BadInput
from agg.files import read_text


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int = 128
    gated: bool = True
    has_experts: bool = False

    @property
    def widths(self) -> dict[str, int]:
        """Each column-parallel projection's N over all ranks. The gate and the up projection are one GEMM."""
        return {
            "qkv": (self.heads + 2 * self.kv_heads) * self.head_size,
            "mlp": self.intermediate * (2 if self.gated else 1),
        }

    @property
    def row_parallel_widths(self) -> dict[str, int]:
        """Each row-parallel projection's K over all ranks."""
        return {"attention-output": self.heads * self.head_size, "mlp-down": self.intermediate}

    def warnings(self, world: int) -> list[str]:
        found = []
        if self.kv_heads % world:
            found.append(
                f"{self.name} has {self.kv_heads} KV heads for {world} ranks. agg divides their columns evenly; "
                "a framework that repeats KV heads has a wider qkv, which you can give with --shapes."
            )
        if self.has_experts:
            found.append(f"{self.name} has experts. Its mlp here is a dense layer of width {self.intermediate}.")
        return found


PRESETS = {
    model.name: model
    for model in (
        Model("llama3-8b", 4096, 14336, 32, 8),
        Model("llama3-70b", 8192, 28672, 64, 8),
        Model("llama3-405b", 16384, 53248, 128, 8),
        Model("gpt3-175b", 12288, 49152, 96, 96, gated=False),
    )
}
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_INTERMEDIATE = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff")
_ACTIVATION = ("feed_forward_proj", "hidden_act", "hidden_activation", "activation_function", "activation")
_HEAD_SIZE = ("head_dim", "d_kv", "kv_channels")
# The families whose configs may leave the intermediate size out, and then mean four times the hidden size.
_FOUR_TIMES_HIDDEN = ("", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gptj")
_GEMMA_HEAD_SIZE = 256
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def is_preset(text: str) -> bool:
    return text.strip().lower() in PRESETS


def load_model(text: str) -> Model:
    """A preset's name, a config.json, or a folder with one."""
    if not is_preset(text) and os.path.exists(text):
        return _read_config(Path(text, "config.json") if os.path.isdir(text) else Path(text))
    try:
        return PRESETS[choose("model", text, PRESETS)]
    except BadInput as error:
        raise BadInput(f"{error} Or give the path of a Hugging Face config.json on this machine.") from None


def _read_config(path: Path) -> Model:
    text = read_text(path, "model's config")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON ({error}). Name a Hugging Face config.json.") from None
    config = config if isinstance(config, dict) else {}
    # A multimodal model keeps its language model in a table of its own.
    nested = (config.get(key) for key in ("text_config", "llm_config"))
    try:
        return _from_config(next((table for table in nested if isinstance(table, dict)), config))
    except BadInput as error:
        raise BadInput(f"In {path}: {error}") from None


def _from_config(config: dict[str, Any]) -> Model:
    if config.get("kv_lora_rank"):
        raise BadInput("kv_lora_rank means latent attention, which has no QKV projection. Use --shapes.")
    hidden, heads = _size(config, _HIDDEN), _size(config, _HEADS)
    one_kv_head = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    family = str(config.get("model_type") or "")
    gated = _is_gated(config, family)
    intermediate = _size(config, _INTERMEDIATE, 4 * hidden if family in _FOUR_TIMES_HIDDEN and not gated else None)
    head_size = _GEMMA_HEAD_SIZE if family.startswith("gemma") else None if hidden % heads else hidden // heads
    return Model(
        name=family or "model",
        hidden=hidden,
        # The first Qwen counts the gate in its intermediate size.
        intermediate=intermediate // 2 if family == "qwen" else intermediate,
        heads=heads,
        kv_heads=1 if one_kv_head else _size(config, _KV_HEADS, heads),
        head_size=_size(config, _HEAD_SIZE, head_size),
        gated=gated,
        has_experts=any(config.get(key) for key in _EXPERTS),
    )


def _size(config: dict[str, Any], keys: tuple[str, ...], default: int | None = None) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        if default:
            return default
        raise BadInput(f"there is no {keys[0]}. Add it to a copy of the config, or use --shapes.")
    if type(config[key]) is not int or not 0 < config[key] < 2**31:
        raise BadInput(f"{key} cannot be {config[key]!r}. Use a positive whole number.")
    return config[key]


def _is_gated(config: dict[str, Any], family: str) -> bool:
    """A config does not say. SiLU goes with a gate, and GELU and ReLU without, except in Gemma."""
    activation = next((str(config[key]).lower() for key in _ACTIVATION if config.get(key)), None)
    if family.startswith(("gemma", "chatglm")):
        return True
    if activation is None:
        return "intermediate_size" in config or "num_key_value_heads" in config
    return activation in ("silu", "swish") or activation.startswith("gated") or activation.endswith("glu")
