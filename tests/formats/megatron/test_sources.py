"""Megatron sources as they come, and damaged."""

import argparse
import os
import pickle
import shutil

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

import reshard
from tests.support import golden, tiny, weights


@pytest.fixture
def llama(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path)


def refused(source, tmp_path, message, **options):
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(source, tmp_path / "out", "hf", **options)
    assert not (tmp_path / "out").exists()


def exports(source, twin, tmp_path, **options):
    result = reshard.convert(source, tmp_path / "out", "hf", **options)
    weights.assert_same(tmp_path / "out", twin)
    return result


@pytest.mark.parametrize("kind", ["legacy", "torch_dist"])
@pytest.mark.parametrize("how", ["iteration folder", "release", "chosen iteration", "tracker with BOM"])
def test_every_way_of_naming_the_iteration(llama, tmp_path, kind, how):
    run, options = llama / kind, {}
    tracker = run / "latest_checkpointed_iteration.txt"
    if how == "release":
        (run / "iter_0000010").rename(run / "release")
        tracker.write_text("release\n")
    elif how == "chosen iteration":
        tracker.write_text("20")
        options = {"iteration": 10}
    elif how == "tracker with BOM":
        tracker.write_bytes(b"\xef\xbb\xbf10\r\n\r\n")
    exports(run / "iter_0000010" if how == "iteration folder" else run, llama / "hf", tmp_path, **options)


def test_a_tracker_that_names_a_missing_iteration(llama, tmp_path):
    (llama / "legacy/latest_checkpointed_iteration.txt").write_text("20")
    refused(llama / "legacy", tmp_path, "names step 20, .*iter_0000010")


@pytest.mark.parametrize("name", ["llama_tp2pp2", "mixtral_tp2ep2", "v021_qwen3_moe_tp2pp2ep2etp1"])
@pytest.mark.parametrize("with_args", [True, False])
def test_any_missing_rank_file_is_refused(tmp_path, name, with_args):
    folder = golden.unpack(name, tmp_path)
    files = weights.rank_files(folder / "legacy")
    if not with_args:
        (folder / "legacy/iter_0000010/run_config.yaml").unlink(missing_ok=True)
        for path in files.values():
            weights.edit_rank(path, lambda state: state.pop("args"))
    for rank, path in files.items():
        path.rename(tmp_path / "aside")
        refused(folder / "legacy", tmp_path, rank, like=folder / "hf")
        (tmp_path / "aside").rename(path)
    exports(folder / "legacy", folder / "hf", tmp_path, like=folder / "hf")


@pytest.mark.parametrize("path", ["legacy/iter_0000010/mp_rank_01_001/model_optim_rng.pt", "torch_dist/*/__1_0.distcp"])
def test_a_short_file_is_refused_by_name(llama, tmp_path, path):
    file = next(llama.glob(path))
    os.truncate(file, file.stat().st_size - 100)
    refused(llama / path.split("/")[0], tmp_path, f"{file.parent.name}/{file.name} is cut short")


def test_a_missing_distcp_file(llama, tmp_path):
    (llama / "torch_dist/iter_0000010/__2_0.distcp").unlink()
    refused(llama / "torch_dist", tmp_path, r"__2_0\.distcp is missing")


def edit_index(folder, change):
    path = folder / "torch_dist/iter_0000010/.metadata"
    index = pickle.loads(path.read_bytes())
    change(index)
    path.write_bytes(pickle.dumps(index))


def test_a_missing_chunk_which_torch_would_load_without_a_word(llama, tmp_path):
    edit_index(llama, lambda index: index.state_dict_metadata["decoder.layers.mlp.linear_fc2.weight"].chunks.pop())
    refused(llama / "torch_dist", tmp_path, r"linear_fc2\.weight.* is incomplete")


def test_an_index_that_points_outside_the_checkpoint(llama, tmp_path):
    edit_index(llama, lambda index: setattr(next(iter(index.storage_data.values())), "relative_path", "../../x"))
    refused(llama / "torch_dist", tmp_path, "outside the checkpoint")


def test_unknown_and_missing_tensors_are_named(llama, tmp_path):
    path = weights.rank_files(llama / "legacy")["mp_rank_00_001"]
    weights.edit_rank(path, lambda state: state["model"].update({"decoder.layers.0.mlp.extra.weight": torch.ones(2)}))
    refused(llama / "legacy", tmp_path, r"decoder\.layers\.0\.mlp\.extra\.weight")
    edit_index(llama, lambda index: index.state_dict_metadata.pop("decoder.final_layernorm.weight"))
    refused(llama / "torch_dist", tmp_path, r"lacks 'decoder\.final_layernorm\.weight'")


@pytest.mark.parametrize("verify", ["none", "bytes"])
def test_tied_copies_that_differ_are_refused(tmp_path, verify):
    run = golden.unpack("qwen2_tied_tp2pp2", tmp_path) / "legacy"
    weights.edit_rank(
        weights.rank_files(run)["mp_rank_01_001"], lambda s: s["model"]["output_layer.weight"][3, 5].add_(1)
    )
    refused(run, tmp_path, r"output_layer\.weight.*mp_rank_01_001.*differs", verify=verify)


def test_ranks_that_disagree_on_a_norm_are_refused(llama, tmp_path):
    path = weights.rank_files(llama / "legacy")["mp_rank_01_001"]
    weights.edit_rank(path, lambda state: state["model"]["decoder.final_layernorm.weight"][0].add_(1))
    refused(llama / "legacy", tmp_path, "final_layernorm.*The ranks disagree")


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["legacy", "torch_dist"])
def test_nothing_in_a_pickle_runs(llama, tmp_path, kind):
    for path in (llama / kind).rglob("*.pt"):
        weights.edit_rank(path, lambda state: setattr(state["args"], "timers", Bomb(tmp_path / "ran")))
    exports(llama / kind, llama / "hf", tmp_path)
    reshard.convert(llama / kind, tmp_path / "again", "megatron")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert "timers" not in vars(
            torch.load(next((tmp_path / "again").rglob("common.pt")), weights_only=True)["args"]
        )
    assert not (tmp_path / "ran").exists()


def test_views_of_one_flat_buffer_and_transposed_tensors(llama, tmp_path):
    """Under the distributed optimizer, parameters are views with offsets. A saved view also keeps its strides."""

    def as_views(state):
        tensors = {key: value for key, value in state["model"].items() if torch.is_tensor(value)}
        flat, at = torch.zeros(sum(value.numel() + 3 for value in tensors.values()), dtype=torch.bfloat16), 3
        for key, value in tensors.items():
            view = flat[at : at + value.numel()]
            view = view.view(value.shape[::-1]).T if "linear" in key and value.ndim == 2 else view.view(value.shape)
            state["model"][key], at = view.copy_(value), at + value.numel() + 3

    for path in weights.rank_files(llama / "legacy").values():
        weights.edit_rank(path, as_views)
    exports(llama / "legacy", llama / "hf", tmp_path)


def test_without_an_architecture_it_needs_like_and_names_the_base(tmp_path, llama):
    swift = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path)
    refused(swift / "torch_dist", tmp_path, "--like HF_DIR. It names the base model 'hf'")
    bare = llama / "torch_dist/iter_0000010"
    torch.save({}, bare / "common.pt")
    refused(bare, tmp_path, "--like")
    exports(bare, llama / "hf", tmp_path, like=llama / "hf")


def test_without_an_architecture_inspect_says_what_is_stored(llama):
    torch.save({}, llama / "torch_dist/iter_0000010/common.pt")
    index = FileSystemReader(llama / "torch_dist/iter_0000010").read_metadata().state_dict_metadata
    sizes = [entry.size.numel() * entry.properties.dtype.itemsize for entry in index.values() if hasattr(entry, "size")]
    found = reshard.inspect(llama / "torch_dist")
    assert (found.format, found.family, found.complete) == ("megatron", None, None)
    assert (found.tensors, found.bytes) == (len(sizes), sum(sizes))
    assert "--like" in found.warnings[0]
    assert reshard.inspect(llama / "torch_dist", like=llama / "hf").complete

    held = []
    for path in weights.rank_files(llama / "legacy").values():
        weights.edit_rank(path, lambda state: state.pop("args"))
        model = torch.load(path, weights_only=False)["model"]
        held += [value.nbytes for key, value in model.items() if "_extra_state" not in key]
    found = reshard.inspect(llama / "legacy")
    assert (found.format, found.iteration, found.tensors, found.bytes) == ("megatron-legacy", 10, len(held), sum(held))


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "rope_theta"),
        ({"vocab_size": 300}, "vocab_size"),
    ],
)
def test_like_that_disagrees_is_refused_by_field(llama, tmp_path, ours, changes, field):
    source = llama / "torch_dist"
    if ours:
        source = reshard.convert(llama / "hf", tmp_path / "ours", "megatron").target
    refused(source, tmp_path, field, like=weights.edit_config(llama / "hf", **changes))


def test_zarr_and_an_unfinished_save_are_refused_with_the_way_out(llama, tmp_path):
    marker = llama / "torch_dist/iter_0000010/metadata.json"
    marker.write_text('{"sharded_backend": "zarr"}')
    refused(llama / "torch_dist", tmp_path, "zarr.*--ckpt-format torch_dist")
    marker.unlink()
    refused(llama / "torch_dist", tmp_path, "has no metadata.json, so Megatron's save did not finish")


def test_weights_alone_fetch_no_optimizer_bytes(tmp_path, monkeypatch):
    from reshard.storage.local import LocalStore

    folder = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path)
    index = pickle.loads((folder / "torch_dist/iter_0000010/.metadata").read_bytes())
    state = [place for key, place in index.storage_data.items() if key.fqn.startswith("optimizer.")]
    reads, real = [], LocalStore.read_into

    def record(self, path, offset, buffer, version=None):
        reads.append((path, offset, offset + len(buffer)))
        real(self, path, offset, buffer, version)

    monkeypatch.setattr(LocalStore, "read_into", record)
    result = exports(folder / "torch_dist", folder / "hf", tmp_path, verify="none")
    assert state and result.dropped["optimizer state"]
    for path, start, stop in reads:
        assert not any(p.relative_path == path and start < p.offset + p.length and p.offset < stop for p in state)
    assert sum(path.endswith("distcp") for path, *_ in reads) < len(weights.load(folder / "hf"))


@pytest.mark.parametrize("version", [None, 1.0, 3.0])
@pytest.mark.parametrize("old_norms", [True, False])
def test_pre_core_files_in_each_qkv_order(tmp_path, version, old_norms):
    heads, size, tp = 4, 8, 2
    twin = tiny.save(tmp_path / "hf", "llama", num_attention_heads=heads, num_key_value_heads=heads, vocab_size=256)
    hf = weights.load(twin)
    first, second, last = ("input_layernorm", "post_attention_layernorm", "final_layernorm")
    if not old_norms:
        first, second, last = (name.replace("layernorm", "norm") for name in (first, second, last))
    for rank in range(tp):

        def share(name, axis=0, rank=rank):
            return hf[f"{name}.weight"].chunk(tp, axis)[rank].clone()

        encoder = {f"{last}.weight": hf["model.norm.weight"]}
        for i in range(2):
            at = f"model.layers.{i}"
            qkv = torch.stack([share(f"{at}.self_attn.{x}_proj").view(heads // tp, size, -1) for x in "qkv"])
            order = {None: (0, 1, 2, 3), 1.0: (1, 2, 0, 3), 3.0: (1, 0, 2, 3)}[version]
            layer = {
                "self_attention.query_key_value": qkv.permute(order).flatten(0, 2),
                "self_attention.dense": share(f"{at}.self_attn.o_proj", 1),
                "mlp.dense_h_to_4h": torch.cat([share(f"{at}.mlp.gate_proj"), share(f"{at}.mlp.up_proj")]),
                "mlp.dense_4h_to_h": share(f"{at}.mlp.down_proj", 1),
                first: hf[f"{at}.input_layernorm.weight"],
                second: hf[f"{at}.post_attention_layernorm.weight"],
            }
            encoder |= {f"layers.{i}.{name}.weight": value for name, value in layer.items()}
        language = {
            "embedding": {"word_embeddings": {"weight": share("model.embed_tokens")}},
            "transformer" if old_norms else "encoder": encoder,
            "output_layer": {"weight": share("lm_head")},
        }
        path = tmp_path / f"old/mp_rank_{rank:02d}/model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save({"model": {"language_model": language}} | ({"checkpoint_version": version} if version else {}), path)
    exports(tmp_path / "old", twin, tmp_path, like=twin)


def test_fp8_history_in_extra_state_is_left_behind(tmp_path):
    import io

    folder = golden.unpack("te_llama_tp2pp2", tmp_path)
    values = [None, io.BytesIO(b"history"), torch.empty(0, dtype=torch.uint8), torch.arange(99, dtype=torch.uint8)]
    for path, value in zip(weights.rank_files(folder / "legacy").values(), values, strict=True):
        weights.edit_rank(path, lambda s, v=value: s["model"].update({k: v for k in s["model"] if "_extra" in k}))
    exports(folder / "legacy", folder / "hf", tmp_path)


def test_rank_files_of_two_saves_are_refused(llama, tmp_path):
    shutil.copytree(llama / "legacy/iter_0000010/mp_rank_00_000", llama / "legacy/iter_0000010/mp_rank_00")
    refused(llama / "legacy", tmp_path, "different saves")


def test_saves_in_both_formats_in_one_folder_are_refused(llama, tmp_path):
    shutil.copytree(llama / "legacy/iter_0000010", llama / "torch_dist/iter_0000010", dirs_exist_ok=True)
    refused(llama / "torch_dist", tmp_path, "format megatron would be read, and not that in megatron-legacy")


def test_single_grouped_weights_and_fused_down_projections(tmp_path):
    """A real save, regrouped here as those two options are documented to store it."""
    folder = golden.unpack("te_deepseek_v3_tp2pp2ep2", tmp_path)

    def regroup(state):
        model = state["model"]
        for stem in [key[:-1] for key in model if key.endswith(".weight0")]:
            model[stem] = torch.stack([model.pop(f"{stem}{expert}") for expert in range(3)])
        for layer in [key.partition("self_attention.")[0] for key in model if key.endswith("kv_down_proj.weight")]:
            parts = [model.pop(f"{layer}self_attention.linear_{x}_down_proj.weight") for x in ("q", "kv")]
            fused = f"{layer}self_attention.linear_qkv_down_proj"
            model[f"{fused}.weight"] = torch.cat(parts)
            model[f"{fused}.layer_norm_weight"] = model.pop(f"{layer}input_layernorm.weight")
        assert any("qkv_down_proj" in key for key in model)

    for path in weights.rank_files(folder / "legacy").values():
        weights.edit_rank(path, regroup)
    exports(folder / "legacy", folder / "hf", tmp_path)
