"""The check's own structure, and what it does with a module, axis or parameter that it has no row for."""

import dataclasses

import numpy as np
import pytest
import torch

from reshard.errors import InputError
from reshard.forward import modules
from reshard.forward.driver import preflight, sizing, tolerance
from reshard.forward.rank import compare
from reshard.forward.records import Errors, Trace
from tests.forward.helpers import convert, open_side
from tests.support import tiny


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return open_side(tiny.save(tmp_path_factory.mktemp("hf"), "llama"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("glm4", r"the module 'post_self_attn_layernorm' \(Glm4RMSNorm\) of Glm4DecoderLayer"),
        ("stablelm", "the parameter 'norm.bias' of StableLmModel"),
    ],
)
def test_what_transformers_builds_without_a_row_is_refused(model_type, words, llama, run):
    with pytest.raises(InputError, match=f"does not know {words}"):
        run(dataclasses.replace(llama, config={**llama.config, "model_type": model_type, "pad_token_id": None}), llama)


@pytest.mark.slow
def test_a_parameter_of_megatrons_without_an_axis_is_refused_in_the_preflight(llama, group, tmp_path):
    """Latent attention has no row for a sink."""
    plain = open_side(convert(llama.store.url, tmp_path / "out"))
    latent = {"multi_latent_attention": True, "v_head_dim": llama.sizes.head_dim, "rope_type": "rope"}
    args = latent | {"softmax_type": "learnable", "num_query_groups": llama.sizes.heads}
    target = dataclasses.replace(plain, megatron_args={**plain.megatron_args, **args})
    with pytest.raises(InputError, match=r"does not know the tensor-parallel axis of Megatron's '.*softmax_offset'"):
        preflight.dry_run(group, llama, target, sizing.plan_pair(llama, target, "fp32", group.capacity()), print)


def test_a_known_attribute_with_an_unknown_class_or_a_layers_own_parameter_is_refused():
    layer = torch.nn.ModuleDict({"self_attention": torch.nn.Linear(1, 1)})
    with pytest.raises(InputError, match=r"the module 'self_attention' \(Linear\)"):
        modules.children(layer, "megatron")
    layer.scale = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(InputError, match="the parameter 'scale'"):
        modules.children(layer, "megatron")


def test_a_towers_parameter_without_an_axis_is_refused():
    with pytest.raises(InputError, match=r"axis of Megatron's 'vision_model\.decoder\.layers\.0\.gate'"):
        modules.tower_sharding("vision_model.decoder.layers.0.gate")


def test_an_error_is_never_dropped_for_its_name():
    with pytest.raises(InputError, match="does not know the module 'indexer'"):
        list(tolerance.measures(0, Errors({"attention": 0.0, "indexer": 1.0}), Errors()))


def test_a_module_that_one_side_lacks_fails_unless_it_is_a_fused_norm():
    rows = np.ones((2, 3))
    errors = compare.trace_errors(
        Trace({"mlp": rows}), Trace(dict.fromkeys(("mlp_norm", "shared_expert", "mlp"), rows))
    )
    (failed,) = [measure for measure in tolerance.measures(0, errors, Errors()) if not measure.ok]
    assert (failed.module, failed.detail) == ("shared_expert", "Only the reference has this module.")
