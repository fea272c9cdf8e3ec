"""Rank files beyond the goldens: every family, other meshes, older pickles, and models with no family."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from reshard.families.registry import BUILT_IN, MULTIMODAL
from reshard.formats.trainers.by_key import RENAMED
from tests.formats.trainers import saves
from tests.support import peers, tiny, tiny_vision, weights
from tests.support.trainers import as_rank, save_verl

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def exported(source, **options):
    reshard.convert(source, source.parent / "out", "hf", **options)
    return source.parent / "out"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_comes_out_as_transformers_saves_it(family, tmp_path):
    model = tiny.build(family)
    model.save_pretrained(tmp_path / "twin")
    weights.assert_same(exported(save_verl(tmp_path / "actor", model.state_dict(), model.config)), tmp_path / "twin")


@pytest.mark.parametrize("name", peers.TWINS)
def test_so_do_the_newest(name, tmp_path):
    model = peers.model(peers.unpack(name, tmp_path) / "hf")
    source = save_verl(tmp_path / "actor", model.state_dict(), model.config, (2,))
    weights.assert_same(peers.model(exported(source)).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_and_those_with_a_tower(family, tmp_path):
    model = tiny_vision.build(family)
    model.save_pretrained(tmp_path / "twin")
    assert reshard.diff(tmp_path / "twin", save_verl(tmp_path / "actor", model.state_dict(), model.config, (2,))).ok


MESHES = {
    "one rank, plain tensors": ((1,), lambda key, value: None),
    "more ranks than rows": ((19,), lambda key, value: [Shard(0)]),
    "the last axis": ((3,), lambda key, value: [Shard(value.ndim - 1)]),
    "two axes": ((2, 3), lambda key, value: [Shard(0), Shard(min(1, value.ndim - 1))]),
    "replicas last": ((3, 2), lambda key, value: [Shard(0), Replicate()]),
}


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_any_mesh_of_shards_and_replicas(family, mesh, tmp_path):
    model = tiny.build(family)
    model.save_pretrained(tmp_path / "twin")
    source = save_verl(tmp_path / "actor", model.state_dict(), model.config, *MESHES[mesh])
    weights.assert_same(exported(source), tmp_path / "twin")
    reshard.convert(source, tmp_path / "mcore", "megatron-legacy", tp=2, ep=2, etp=1)
    assert reshard.verify(tmp_path / "twin", tmp_path / "mcore").ok


def edit_specs(actor, change):
    for rank, path in enumerate(sorted(actor.glob("model_*.pt"))):
        with as_rank(rank, (3,)):
            state = torch.load(path, weights_only=False)
            for value in state.values():
                change(value._spec)
            torch.save(state, path)


class OldMesh:
    def __init__(self, mesh):
        self.device_type, self.mesh, self.mesh_dim_names = "cuda", torch.arange(3, dtype=torch.int), ("fsdp",)
        self._coordinate_on_dim = list(mesh.get_coordinate())


def test_a_mesh_as_older_torch_pickled_it(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_moe", tmp_path)
    edit_specs(
        save.source, lambda spec: vars(spec).update(mesh=OldMesh(spec.mesh)) if hasattr(spec.mesh, "size") else 0
    )
    weights.assert_same(exported(save.source), save.twin)


@pytest.mark.parametrize("placement", [Partial(), _StridedShard(0, split_factor=2)], ids=lambda p: type(p).__name__)
def test_an_unknown_placement_is_refused_by_name(placement, tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_moe", tmp_path)
    edit_specs(save.source, lambda spec: vars(spec).update(placements=(placement,)))
    with pytest.raises(reshard.InputError, match=f"the placement {type(placement).__name__}"):
        reshard.inspect(save.source)


def test_a_rank_goes_by_its_coordinate_and_cannot_stand_in_for_another(tmp_path):
    save = saves.unpack("verl_fsdp1_qwen3_moe", tmp_path)
    first, second = (save.source / f"model_world_size_3_rank_{rank}.pt" for rank in (0, 1))
    data = first.read_bytes()
    shutil.copy(second, first)
    with pytest.raises(reshard.InputError, match="do not each have one place in the mesh"):
        reshard.inspect(save.source)
    second.write_bytes(data)
    weights.assert_same(exported(save.source), save.twin)


def test_buffers_that_differ_between_ranks_are_refused(tmp_path):
    model = tiny.build("deepseek_v3")
    source = save_verl(tmp_path / "a", model.state_dict(), model.config, (2,), lambda key, value: None)
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    weights.edit_rank(source / "model_world_size_2_rank_1.pt", lambda state: state[key].add_(1))
    with pytest.raises(reshard.InputError, match="The ranks disagree"):
        exported(source)


def test_the_names_that_wrappers_add_are_passed_over(tmp_path):
    model = tiny.build("llama")
    state = {
        f"_orig_mod.{k}".replace(".mlp", "._checkpoint_wrapped_module.mlp"): v for k, v in model.state_dict().items()
    }
    dcp.save(
        {"model_state": {"model": state}, "step": torch.tensor(3)}, checkpoint_id=tmp_path / "run/iter_0000007/model"
    )
    dcp.save({"optim": {"a.weight": torch.ones(2)}}, checkpoint_id=tmp_path / "run/iter_0000007/optimizer")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("7")
    model.config.save_pretrained(tmp_path / "like")
    weights.assert_same(exported(tmp_path / "run", like=tmp_path / "like"), model.state_dict())


def test_two_models_in_one_save_are_named(tmp_path):
    state = tiny.build("llama").state_dict()
    dcp.save({"policy": state, "reference": state}, checkpoint_id=tmp_path)
    with pytest.raises(reshard.InputError, match=r"several models: 'policy\.', 'reference\.'"):
        reshard.inspect(tmp_path)


def no_family(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **tiny.BASE | {"pad_token_id": 0} | fields)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_with_no_family_goes_by_its_keys(tied, tmp_path):
    model = no_family("olmo2", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "twin")
    source = save_verl(tmp_path / "actor", model.state_dict(), model.config)
    weights.assert_same(exported(source), tmp_path / "twin")
    assert reshard.verify(source, tmp_path / "twin").ok
    with pytest.raises(reshard.InputError, match="olmo2"):
        reshard.convert(source, tmp_path / "mcore", "megatron")


def test_its_tied_head_is_compared_before_it_is_dropped(tmp_path):
    model = no_family("olmo2", tie_word_embeddings=True)
    state = model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1}
    with pytest.raises(reshard.InputError, match=r"'lm_head\.weight' .* differs"):
        exported(save_verl(tmp_path / "actor", state, model.config))


def test_but_not_where_transformers_renames_them(tmp_path):
    model = no_family("phimoe", **tiny.FOUR_EXPERTS)
    model.save_pretrained(tmp_path / "release")
    source = save_verl(tmp_path / "actor", model.state_dict(), model.config)
    with pytest.raises(reshard.InputError, match="other names than its files have"):
        exported(source)
    with pytest.raises(reshard.InputError, match="do not both have"):
        exported(source, like=tmp_path / "release")
    release = weights.load(tmp_path / "release")  # as transformers 4 holds it
    weights.assert_same(
        exported(save_verl(tmp_path / "old", release, model.config), like=tmp_path / "release"), release
    )


def test_every_type_that_transformers_renames_is_listed():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping as rules
    from transformers.models.auto import modeling_auto as auto

    classes = [
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    ]
    renamed = {kind for kind, name in classes if rules(kind) or rules(name)}
    assert len(renamed) > 50 and renamed - {*MULTIMODAL, *(family.model_type for family in BUILT_IN)} <= RENAMED


def test_automodel_with_no_family_cannot_lose_its_last_rank(tmp_path):
    save = saves.unpack("dcp_safetensors_automodel_qwen3_moe", tmp_path)
    folder = save.source / "model"
    weights.edit_config(folder / ".hf_metadata", model_type="acme")
    (folder / ".hf_metadata/fqn_to_file_index_mapping.json").unlink()
    keys = weights.load(folder)
    (tmp_path / "like").mkdir()
    weights.save(tmp_path / "like", keys)
    shutil.copy(folder / ".hf_metadata/config.json", tmp_path / "like")
    assert reshard.inspect(folder, like=tmp_path / "like").complete
    (folder / "shard-00003-model-00001-of-00001.safetensors").unlink()
    with pytest.raises(reshard.InputError, match="shard-00003"):
        reshard.inspect(folder, like=tmp_path / "like")


def test_verls_lora_needs_its_alpha_and_can_be_given_apart(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    settings = save.source / "lora_train_meta.json"
    with pytest.raises(reshard.InputError, match="an adapter of its own"):
        reshard.inspect(save.source, adapter=save.source)
    for rank, path in enumerate(sorted(save.source.glob("model_*.pt"))):
        with as_rank(rank, (3,)):
            torch.save({k: v for k, v in torch.load(path, weights_only=False).items() if "lora_" in k}, path)
    with pytest.raises(reshard.InputError, match="with no base model"):
        reshard.inspect(save.source)
    out = exported(save.root / "base", adapter=save.source)
    torch.testing.assert_close(weights.load(out), weights.load(save.twin), rtol=0, atol=1e-5)
    settings.write_text(json.dumps({"r": 4}))
    with pytest.raises(reshard.InputError, match="but not its alpha"):
        reshard.inspect(save.root / "base", adapter=save.source)


@pytest.mark.parametrize("given", ["verl", "verl/global_step_7"])
def test_verls_lora_is_found_from_its_run_or_its_step(given, tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    earlier = save.root / "verl/global_step_3/actor"  # the tracker decides, so this is never read
    earlier.mkdir(parents=True)
    (earlier / "model_world_size_1_rank_0.pt").touch()
    out = exported(save.root / "base", adapter=save.root / given)
    torch.testing.assert_close(weights.load(out), weights.load(save.twin), rtol=0, atol=1e-5)
    (save.root / "verl/latest_checkpointed_iteration.txt").write_text("8")
    with pytest.raises(reshard.InputError, match=r"names step 8, but .* has no weights of that step"):
        reshard.inspect(save.root / "base", adapter=save.root / "verl")
