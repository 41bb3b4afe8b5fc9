"""A Hugging Face config.json as a Model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from agg.benchmark.plan.models.transformer import Experts, Latent, Model
from agg.errors import BadInput
from agg.files import read_text

Config = dict[str, Any]

_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_BLOCKS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num", "num_attention_groups")
_HEAD_SIZE = ("head_dim", "d_kv", "kv_channels", "attention_head_dim")
_INTERMEDIATE = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff")
_ACTIVATION = (
    "mlp_hidden_act", "feed_forward_proj", "hidden_act", "hidden_activation", "activation_function", "activation",
)  # fmt: skip
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "moe_k", "moe_top_k")
_SHARED_WIDTH = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")

# The families whose layers the tests compare with those that transformers builds. A config does not say whether its
# MLP has a gate, so the family does.
GATED_FAMILIES = (
    "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe",
    "gpt_oss", "granite", "granitemoe", "llama", "llama4_text", "minimax_m2", "ministral3", "mistral", "mixtral",
    "olmo2", "olmo3", "olmoe", "phi3", "phimoe", "qwen2", "qwen2_5_vl_text", "qwen2_moe", "qwen3", "qwen3_moe",
    "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3",
)  # fmt: skip
PLAIN_FAMILIES = (
    "bloom",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "nemotron",
    "opt",
    "phi",
    "starcoder2",
)
# These have experts even where a config, as a nested one may, leaves their counts out.
_SPARSE_FAMILIES = (
    "deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "llama4_text", "minimax_m2", "mixtral",
    "olmoe", "phimoe", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text",
)  # fmt: skip
# The families whose configs may leave the intermediate size out, and then mean four times the hidden size.
_FOUR_TIMES_HIDDEN = ("", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gptj")
# A config may leave out a key that has its family's default. These are the defaults that no rule below would give.
_FAMILY_DEFAULTS: dict[str, Config] = {
    "deepseek_v2": {"kv_lora_rank": 512, "q_lora_rank": 1536, "n_shared_experts": 2, "moe_intermediate_size": 1407},
    "deepseek_v3": {
        "kv_lora_rank": 512, "q_lora_rank": 1536, "n_routed_experts": 256, "n_shared_experts": 1,
        "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
    },
    "glm4_moe": {"n_shared_experts": 1, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "gpt_oss": {"head_dim": 64},
    "llama": {
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": None,
    },
    "mistral": {"num_key_value_heads": 8},
    "qwen2_moe": {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    "qwen3_moe": {"moe_intermediate_size": 768},
    "qwen3_vl_moe_text": {"moe_intermediate_size": 1408},
    "starcoder2": {"num_key_value_heads": 2},
    **{family: {"multi_query": True} for family in ("falcon", "gpt_bigcode")},
    **{family: {"num_attention_heads": 8, "num_key_value_heads": 4} for family in ("gemma2", "gemma3_text")},
    **{
        family: {"head_dim": 128}
        for family in ("glm4", "llama4_text", "minimax_m2", "ministral3", "qwen3", "qwen3_vl_text")
    },
}  # fmt: skip


def read_config(path: Path, name: str | None = None) -> Model:
    """Without a `name`, the model takes its family's."""
    text = read_text(path, "model's config")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON ({error}). Name a Hugging Face config.json.") from None
    try:
        return _from_config(_language_model(config if isinstance(config, dict) else {}), name)
    except BadInput as error:
        raise BadInput(f"In {name or path}: {error}") from None


def _language_model(config: Config) -> Config:
    """A multimodal model keeps it in a table of its own."""
    for key in ("text_config", "llm_config", "language_config", "thinker_config"):
        if isinstance(config.get(key), dict):
            return _language_model(config[key])
    return config


def _from_config(config: Config, name: str | None) -> Model:
    family = str(config.get("model_type") or "")
    config = _FAMILY_DEFAULTS.get(family, {}) | config
    hidden, heads, blocks = _size(config, _HIDDEN), _size(config, _HEADS), _optional_size(config, _BLOCKS)
    gated, latent, experts = _is_gated(config, family), _latent(config), _experts(config, family, blocks)
    all_sparse = experts is not None and experts.blocks == blocks
    one_kv_head = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    head_size = 256 if family.startswith("gemma") else None if hidden % heads else hidden // heads
    model = Model(
        name=name or family or "model",
        hidden=hidden,
        intermediate=None if all_sparse else _dense_width(config, family, hidden, gated),
        heads=heads,
        kv_heads=1 if one_kv_head else _size(config, _KV_HEADS, heads),
        blocks=blocks,
        head_size=_size(config, ("v_head_dim",)) if latent else _size(config, _HEAD_SIZE, head_size),
        gated=gated,
        latent=latent,
        experts=experts,
    )
    return replace(model, guess=_guess(model, config, family))


def _dense_width(config: Config, family: str, hidden: int, gated: bool) -> int:
    keys = ("intermediate_size_mlp",) if family == "llama4_text" else _INTERMEDIATE
    width = _size(config, keys, 4 * hidden if family in _FOUR_TIMES_HIDDEN and not gated else None)
    # The first Qwen counts the gate in its intermediate size.
    return width // 2 if family == "qwen" else width


def _latent(config: Config) -> Latent | None:
    if not (kv_rank := _optional_size(config, ("kv_lora_rank",))):
        return None
    sizes = _size(config, ("qk_nope_head_dim",)), _size(config, ("qk_rope_head_dim",))
    return Latent(_optional_size(config, ("q_lora_rank",)), kv_rank, *sizes)


def _experts(config: Config, family: str, blocks: int | None) -> Experts | None:
    # A config that routes tokens must say among how many experts.
    routes = (family in _SPARSE_FAMILIES or _optional_size(config, _TOP_K)) and not config.keys() & _EXPERTS
    total = _size(config, _EXPERTS) if routes else _optional_size(config, _EXPERTS)
    if not total or (sparse_blocks := _sparse_blocks(config, blocks)) == 0:
        return None
    width = _size(config, ("moe_intermediate_size", *_INTERMEDIATE))
    shared_count = 1 if family == "llama4_text" else _optional_size(config, _SHARED_COUNT) or 0
    shared_width = _optional_size(config, _SHARED_WIDTH) or shared_count * width
    return Experts(total, _size(config, _TOP_K), width, shared_width, sparse_blocks)


def _sparse_blocks(config: Config, blocks: int | None) -> int | None:
    """How many blocks have experts and no dense MLP."""
    if isinstance(listed := config.get("moe_layers"), list):
        return min(len(listed), _size(config, _BLOCKS))
    first = _optional_size(config, ("first_k_dense_replace", "moe_layer_start_index")) or 0
    step = _size(config, ("decoder_sparse_step", "interleave_moe_layer_step"), 1)
    dense = listed if isinstance(listed := config.get("mlp_only_layers"), list) else []
    if not (first or step > 1 or dense):
        return blocks
    sparse = range(first + step - 1, _size(config, _BLOCKS), step)
    return len(sparse) - len({index for index in dense if type(index) is int and index in sparse})


def _is_gated(config: Config, family: str) -> bool:
    """In other families SiLU goes with a gate, and GELU and ReLU without, except in Gemma."""
    if family in PLAIN_FAMILIES:
        return False
    if family in GATED_FAMILIES or family.startswith(("gemma", "chatglm")):
        return True
    activation = next((str(config[key]).lower() for key in _ACTIVATION if config.get(key)), None)
    if activation is None:
        return "intermediate_size" in config or "num_key_value_heads" in config
    return activation in ("silu", "swish") or activation.startswith("gated") or activation.endswith("glu")


def _guess(model: Model, config: Config, family: str) -> str | None:
    if family not in GATED_FAMILIES + PLAIN_FAMILIES:
        cause = f"agg does not know the family {family!r}" if family else "The config has no model_type"
    elif family in GATED_FAMILIES and not model.latent and not config.keys() & _KV_HEADS:
        cause = f"The config of {model.name} has no {_KV_HEADS[0]}"
    else:
        return None
    attention = "latent attention" if model.latent else f"{model.kv_heads} KV heads"
    widths = [model.intermediate, model.experts and model.experts.active_width]
    mlp = f"{'a' if model.gated else 'no'} gate and width {' or '.join(str(width) for width in widths if width)}"
    return (
        f"{cause}. agg takes each block to have {model.heads} heads of {model.head_size}, {attention}, and an MLP "
        f"with {mlp}. If that is wrong, use --shapes."
    )


def _size(config: Config, keys: tuple[str, ...], default: int | None = None) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        if default:
            return default
        raise BadInput(f"there is no {keys[0]}. Add it to a copy of the config, or use --shapes.")
    if type(config[key]) is not int or not 0 < config[key] < 2**31:
        raise BadInput(f"{key} cannot be {config[key]!r}. Use a positive whole number.")
    return config[key]


def _optional_size(config: Config, keys: tuple[str, ...]) -> int | None:
    """Configs write both 0 and null for a part that the model lacks."""
    given = tuple(key for key in keys if config.get(key))
    return _size(config, given) if given else None
