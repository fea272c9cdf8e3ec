"""What Megatron output holds, beyond what the goldens show."""

import json
import pickle
import shlex

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reshard
from tests.support import golden, tiny, weights

FORMATS = ["megatron", "megatron-legacy"]


def ranks(run):
    return {name: torch.load(path, weights_only=False) for name, path in weights.rank_files(run).items()}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_side_files_and_weights_come_back_byte_for_byte(tmp_path, family, to):
    source = tiny.save(tmp_path / "hf", family)
    side = {"tokenizer.model": b"\xff\x00", "modeling.py": b"raise SystemExit", "chat_templates/a b.jinja": b"{{ x }}"}
    for name, data in side.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    weights.edit_config(source, unknown_key={"a": [1]})
    reshard.convert(source, tmp_path / "mcore", to, tp=2, pp=2, etp=1)
    reshard.convert(tmp_path / "mcore", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", source)
    before, after = weights.contents(source), weights.contents(tmp_path / "back")
    assert after.keys() == before.keys() | {"reshard.json"}
    assert all(after[name] == data for name, data in before.items() if name != "model.safetensors")


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_either_spelling_of_a_config_comes_back_unchanged(tmp_path, version, scaling):
    source, scaling = tiny.save(tmp_path / "hf", "llama"), scaling | {"original_max_position_embeddings": 8192}
    config = {key: value for key, value in weights.config(source).items() if key not in ("rope_parameters", "dtype")}
    if version == 4:
        config |= {"rope_theta": 5e4, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    else:
        config |= {"rope_parameters": scaling | {"rope_theta": 5e4}, "dtype": "bfloat16"}
    (source / "config.json").write_text(text := json.dumps(config | {"unknown_key": 1}))
    reshard.convert(source, tmp_path / "mcore", "megatron", tp=2)
    reshard.convert(tmp_path / "mcore", tmp_path / "back", "hf")
    assert (tmp_path / "back/config.json").read_text() == text


@pytest.mark.parametrize("tp", [4, 8])
def test_fewer_kv_heads_than_ranks_are_cut_evenly_with_nothing_repeated(tmp_path, tp):
    source = tiny.save(tmp_path / "hf", "llama", num_attention_heads=8, num_key_value_heads=2)
    reshard.convert(source, tmp_path / "out", "megatron-legacy", tp=tp)
    hf = weights.load(source)
    groups = [hf[f"model.layers.1.self_attn.{x}_proj.weight"].view(2, -1, 24) for x in "qkv"]
    shards = [
        state["model"]["decoder.layers.1.self_attention.linear_qkv.weight"]
        for state in ranks(tmp_path / "out").values()
    ]
    assert torch.equal(torch.stack(shards), torch.cat(groups, 1).view(tp, -1, 24))


@pytest.mark.parametrize("to", FORMATS)
def test_an_odd_tied_vocabulary_through_tp4_and_pp4(tmp_path, to):
    source = tiny.save(tmp_path / "hf", "qwen2", vocab_size=1001, num_hidden_layers=4)
    (source / "vocab.json").write_text(json.dumps({str(token): token for token in range(900)}))  # fewer than the config
    reshard.convert(source, tmp_path / "out", to, tp=4, pp=4)
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", source)
    if to == "megatron-legacy":
        table = torch.cat(
            [s["model"]["output_layer.weight"] for n, s in ranks(tmp_path / "out").items() if n.endswith("003")]
        )
        assert torch.equal(
            table, torch.nn.functional.pad(weights.load(source)["model.embed_tokens.weight"], (0, 0, 0, 23))
        )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"tp": 3}, "--tp 2 or 4"),
        ("llama", {"ep": 2}, "no experts"),
        ("mixtral", {"ep": 3}, "--ep 2 or 4"),
        ("mixtral", {"etp": 3}, "--etp 2 or 4"),
        ("mixtral", {"etp": 2}, "loses weights.*--etp 1"),
        ("gpt_oss", {"tp": 2}, "--etp 1"),
        ("mixtral", {"layer_spec": "local", "experts": "grouped"}, "--experts sequential"),
        ("llama", {"layer_spec": "both"}, "--layer-spec te or local"),
        ("llama", {"dtype": "fp8"}, "--to hf"),
        ("llama", {"pp": 2, "pipeline_layout": "Et|ttL"}, "3 layers"),
    ],
)
def test_illegal_choices_name_legal_ones_and_write_nothing(tmp_path, family, options, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(tiny.save(tmp_path / "hf", family), tmp_path / "out", "megatron-legacy", **options)
    assert not (tmp_path / "out").exists()


def test_no_chunk_crosses_a_rank_or_outgrows_memory(tmp_path):
    source = tiny.save(tmp_path / "hf", "mixtral", vocab_size=200_000)
    reshard.convert(source, tmp_path / "out", "megatron", tp=2, ep=2, etp=4, memory_per_worker="16MiB")
    index = pickle.loads((tmp_path / "out/iter_0000001/.metadata").read_bytes()).state_dict_metadata
    grids = {
        "embedding.word_embeddings.weight": (2, 1),
        "decoder.layers.self_attention.linear_proj.weight": (2, 1, 2),
        "decoder.layers.mlp.experts.experts.linear_fc1.weight": (2, 4, 8, 1),
        "decoder.layers.mlp.experts.experts.linear_fc2.weight": (2, 4, 1, 4),
    }
    for key, grid in grids.items():
        for chunk in index[key].chunks:
            assert chunk.sizes.numel() * 2 <= 2 << 20
            for at, size, whole, parts in zip(chunk.offsets, chunk.sizes, index[key].size, grid, strict=True):
                assert at // (whole // parts) == (at + size - 1) // (whole // parts)


def test_the_key_scheme_can_be_chosen_where_layers_are_alike(tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", "mixtral"), tmp_path / "out", "megatron", key_scheme="per-layer")
    index = pickle.loads((tmp_path / "out/iter_0000001/.metadata").read_bytes()).state_dict_metadata
    assert tuple(index["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].size) == (4, 80, 24)
    with pytest.raises(reshard.InputError, match="per-layer"):
        reshard.convert(tiny.save(tmp_path / "glm", "glm4_moe"), tmp_path / "no", "megatron", key_scheme="stacked")


def test_progress_through_the_data_survives_a_reshard(tmp_path):
    run = golden.unpack("llama_tp2pp2", tmp_path) / "legacy"
    for path in weights.rank_files(run).values():
        weights.edit_rank(
            path, lambda s: vars(s["args"]).update(consumed_train_samples=77, make_vocab_size_divisible_by=256)
        )
    reshard.convert(run, tmp_path / "out", "megatron-legacy", tp=4)
    state = ranks(tmp_path / "out")["mp_rank_03"]
    args = state["args"]
    assert (state["iteration"], args.consumed_train_samples, args.padded_vocab_size) == (10, 77, 1024)
    assert (args.tensor_model_parallel_size, args.pipeline_model_parallel_size) == (4, 1)


def test_args_refuses_rank_files_whose_mtp_layer_megatron_would_skip(tmp_path):
    source = golden.unpack("te_deepseek_v3_tp2pp2ep2", tmp_path) / "hf"
    reshard.convert(source, tmp_path / "new", "megatron-legacy")
    assert reshard.args(tmp_path / "new").warnings == []
    reshard.convert(source, tmp_path / "old", "megatron-legacy", mtp_module="transformer_layer")
    with pytest.raises(reshard.InputError, match=r"leave it random.*--accept mtp_module"):
        reshard.args(tmp_path / "old")


def test_master_weights_are_refused_a_forward_check_before_any_write(tmp_path):
    source = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    with pytest.raises(reshard.InputError, match="--from-master"):
        reshard.convert(source, tmp_path / "out", "hf", from_master=True, verify="forward")
    assert not (tmp_path / "out").exists()


def test_args_quotes_a_path_for_the_shell(tmp_path):
    target = tmp_path / "a b; $(x)"
    reshard.convert(tiny.save(tmp_path / "hf", "llama"), target, "megatron", pp=2, pipeline_layout="Et|tL")
    result = reshard.args(target)
    assert shlex.split(result.command) == result.flags
    assert result.flags[result.flags.index("--load") + 1] == str(target)


@st.composite
def models(draw):
    """Sizes, and two layouts that are legal for them."""
    kv_heads, group = draw(st.sampled_from([(1, 4), (2, 2), (4, 1), (4, 3)]))
    layers = draw(st.sampled_from([2, 4, 6, 12]))
    sizes = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "head_dim": draw(st.sampled_from([2, 4, 6])),
        "hidden_size": draw(st.integers(1, 12)),
        "moe_intermediate_size": 4 * draw(st.integers(1, 3)),
        "intermediate_size": 4 * draw(st.integers(1, 3)),
        "num_experts": draw(st.sampled_from([4, 12])),
        "vocab_size": draw(st.integers(3, 300)),
        "num_hidden_layers": layers,
        "mlp_only_layers": draw(st.lists(st.integers(1, layers - 1), max_size=1)),
        "tie_word_embeddings": draw(st.booleans()),
        "attention_bias": draw(st.booleans()),
    }

    def layout():
        tp, pp = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([1, 2]))
        chunks = pp * (draw(st.sampled_from([1, 2])) if pp > 1 else 1)
        edges = [0, *sorted(draw(st.lists(st.integers(0, layers), min_size=chunks - 1, max_size=chunks - 1))), layers]
        return {
            "tp": tp,
            "pp": pp,
            "ep": draw(st.sampled_from([1, 2, 4])),
            "etp": draw(st.sampled_from([n for n in (1, 2, 4) if n <= tp])),
            "pipeline_layout": "E" + "|".join("t" * (edges[i + 1] - edges[i]) for i in range(chunks)) + "L",
            "layer_spec": draw(st.sampled_from(["te", "local"])),
            "vocab_multiple": draw(st.sampled_from([1, 16])),
        }

    return sizes, layout(), layout()


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(models(), st.sampled_from(FORMATS))
def test_random_shapes_and_layouts(tmp_path_factory, model, via):
    """From any layout to any other, held against a split made with torch.chunk."""
    sizes, first, second = model
    folder = tmp_path_factory.mktemp("random")
    hf = weights.load(tiny.save(folder / "hf", "qwen3_moe", **sizes))
    accept = ["linear_biases"] if sizes["attention_bias"] else []  # the MLPs have none
    reshard.convert(folder / "hf", folder / "first", via, accept=accept, **first)
    reshard.convert(folder / "first", folder / "second", "megatron-legacy", experts="sequential", **second)
    tp, pp, ep, etp = (second[name] for name in ("tp", "pp", "ep", "etp"))
    counts = [chunk.count("t") for chunk in second["pipeline_layout"].split("|")]
    local = sizes["num_experts"] // ep
    for name, state in ranks(folder / "second").items():
        numbers = [int(part) for part in name.split("_")[2:]]
        t, p, e = numbers[0], numbers[1] if pp > 1 else 0, numbers[-1] if ep > 1 else 0
        for v, chunk in enumerate(state[key] for key in state if key.startswith("model")):
            for i in range(counts[v * pp + p]):
                layer = sum(counts[: v * pp + p]) + i
                ours, theirs = f"decoder.layers.{i}.", f"model.layers.{layer}."
                parts = [
                    hf[f"{theirs}self_attn.{x}_proj.weight"].unflatten(0, (sizes["num_key_value_heads"], -1))
                    for x in "qkv"
                ]
                wanted = {
                    "self_attention.linear_qkv": torch.cat(parts, 1).flatten(0, 1).chunk(tp)[t],
                    "self_attention.linear_proj": hf[f"{theirs}self_attn.o_proj.weight"].chunk(tp, 1)[t],
                }
                mlps = [(f"mlp.experts.local_experts.{j}", f"mlp.experts.{e * local + j}", etp) for j in range(local)]
                for to, of, ways in [("mlp", "mlp", tp)] if layer in sizes["mlp_only_layers"] else mlps:
                    gate, up, down = (hf[f"{theirs}{of}.{x}_proj.weight"] for x in ("gate", "up", "down"))
                    wanted[f"{to}.linear_fc1"] = torch.cat([gate.chunk(ways)[t % ways], up.chunk(ways)[t % ways]])
                    wanted[f"{to}.linear_fc2"] = down.chunk(ways, 1)[t % ways]
                assert all(torch.equal(chunk[f"{ours}{key}.weight"], value) for key, value in wanted.items())
    reshard.convert(folder / "second", folder / "back", "hf")
    weights.assert_same(folder / "back", hf)
