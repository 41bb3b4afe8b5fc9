"""A torchrun worker, of two: what users do to a model's blocks after `parallelize` without sequence parallelism."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaModel

import agg
from tests.api.workers.harness import DEVICE, run_checks, warns_once


def models(**config):
    """Divided and whole. In float32 they take the same steps as in 16 bits, and agree closely."""
    warnings.filterwarnings("ignore", "agg: .*float32")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    whole = LlamaModel(LlamaConfig(**sizes, vocab_size=4, initializer_range=0.3, **config)).to(DEVICE)
    return agg.parallelize(copy.deepcopy(whole), init_device_mesh(DEVICE, (2,)), sequence_parallel=False), whole


def last_state(model):
    return model(torch.arange(3, device=DEVICE)[None]).last_hidden_state


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **named):
        return self.inner(*arguments, **named).add_(1)


def what_a_wrapper_does_to_a_blocks_result_or_a_norms_is_kept():
    for model in (pair := models()):
        first, second = model.layers
        first.post_attention_layernorm.forward = Steered(first.post_attention_layernorm.forward).forward
        second.post_attention_layernorm = Steered(second.post_attention_layernorm)
        model.layers = nn.ModuleList([Steered(first), Steered(second)])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(*map(last_state, pair))


def hooks_on_a_norm_have_the_whole_gradient():
    def gradients(model):
        (first, second), probed = model.layers, []
        shift = torch.zeros(16, device=DEVICE, requires_grad=True)
        first.input_layernorm.register_forward_hook(lambda norm, args, normed: normed + shift)
        first.post_attention_layernorm.register_forward_hook(lambda norm, args, normed: probed.append(normed))
        second.post_attention_layernorm.register_full_backward_pre_hook(lambda norm, grads: (grads[0] * 3,))
        return torch.autograd.grad(last_state(model).sum() + probed[0].sum(), shift)

    torch.testing.assert_close(*map(gradients, models()), rtol=1e-4, atol=1e-4)


def a_hook_that_replaces_the_mlps_result_is_refused():
    ours, _ = models()
    ours.layers[0].mlp.register_forward_hook(lambda mlp, args, result: torch.zeros_like(args[0]))
    with pytest.raises(ValueError, match=r"gave its block a Tensor.* Hook or wrap the block"):
        last_state(ours)


def a_base_model_warns_that_it_leaves_a_tied_head_behind():
    with warns_once("parallelize the model with that head"):
        models(tie_word_embeddings=True)


run_checks(
    what_a_wrapper_does_to_a_blocks_result_or_a_norms_is_kept,
    hooks_on_a_norm_have_the_whole_gradient,
    a_hook_that_replaces_the_mlps_result_is_refused,
    a_base_model_warns_that_it_leaves_a_tied_head_behind,
)
