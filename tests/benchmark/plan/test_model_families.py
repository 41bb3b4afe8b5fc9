"""Each family that agg knows, against the layers that transformers builds on the meta device."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from agg.benchmark.plan.models.hf_config import GATED_FAMILIES, PLAIN_FAMILIES, read_config
from agg.benchmark.plan.models.lookup import PRESETS
from agg.errors import BadInput

pytestmark = pytest.mark.slow
FAMILIES = GATED_FAMILIES + PLAIN_FAMILIES
BLOCKS = 4
# Beyond each family's defaults: what it lacks, and the variants that published models use.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6, "q_lora_rank": None, "first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 128},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_moe": {"decoder_sparse_step": 2},
    "qwen3_moe": {"head_dim": 128, "mlp_only_layers": [0]},
}
ROLES = {
    "q-up": "q_b_proj",
    "kv-up": "kv_b_proj",
    "qkv": "[qkv]_proj|qkv_proj|c_attn|query_key_value",
    "attention-output": r"(attn|attention)\.(o_proj|out_proj|c_proj|dense)",
    "mlp": "gate_proj|up_proj|gate_up_proj|input_linear|c_fc|fc1|fc_in|dense_h_to_4h",
    "mlp-down": r"down_proj|output_linear|mlp\.c_proj|fc2|fc_out|dense_4h_to_h",
}


def configure(family):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, num_hidden_layers=BLOCKS, **CHANGES.get(family, {}))


def read(document, folder):
    (folder / "config.json").write_text(json.dumps(document))
    return read_config(folder / "config.json")


def built_layers(config):
    """For each role, how many blocks have it with how many weights that one token meets."""
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        parameters = dict(AutoModel.from_config(config).named_parameters())
    sparse = {re.search(r"\d+", name)[0] for name, weight in parameters.items() if weight.ndim == 3}
    weights = Counter()
    for name, weight in parameters.items():
        for role, pattern in ROLES.items():
            if re.search(rf"[._]({pattern})(\.weight)?$", name) and weight.ndim > 1:
                block = re.search(r"\d+", name)[0]
                used = weight[0].numel() * config.num_experts_per_tok if weight.ndim == 3 else weight.numel()
                weights[block, role.replace("mlp", "experts") if block in sparse else role] += used
                break
    return Counter((role, count) for (_, role), count in weights.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_are_those_that_transformers_builds(family, tmp_path):
    config = configure(family)
    model = read(config.to_dict(), tmp_path)
    layers = model.column_parallel() + model.row_parallel()
    ours = {("qkv" if name == "q" else name, whole * width): blocks for name, whole, width, blocks in layers}
    assert ours == built_layers(config)
    assert not model.guess


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_is_read_as_transformers_reads_it_or_is_not_passed_over(family, tmp_path):
    config = configure(family)
    # So that the hidden size over the heads is not a family's usual head size by chance.
    config.hidden_size *= 2
    whole, misread = config.to_dict(), []
    for key in filter(re.compile("head|size|expert|lora|dense|sparse|multi_query$|layers").search, whole):
        document = {name: value for name, value in whole.items() if name != key}
        try:
            model = read(document, tmp_path)
        except BadInput:
            continue
        if model.blocks and not model.guess and model != read(whole | _default(config, document, key), tmp_path):
            misread.append((key, _default(config, document, key)))
    assert misread == []


@pytest.mark.parametrize("family", GATED_FAMILIES)
def test_a_config_that_leaves_out_all_its_counts_of_experts_is_not_taken_as_dense(family, tmp_path):
    whole = configure(family).to_dict()
    if read(whole, tmp_path).experts:
        with pytest.raises(BadInput, match="there is no num_"):
            read({key: value for key, value in whole.items() if "expert" not in key}, tmp_path)


def _default(config, document, key):
    return {key: getattr(type(config)(**document), key, None)}


@pytest.mark.parametrize(("preset", "family"), [("mixtral-8x7b", "mixtral"), ("deepseek-v3", "deepseek_v3")])
def test_a_preset_is_the_model_that_transformers_takes_its_familys_defaults_from(preset, family, tmp_path):
    from transformers import AutoConfig

    assert replace(read(AutoConfig.for_model(family).to_dict(), tmp_path), name=preset) == PRESETS[preset]
