import json
import zipfile
from dataclasses import replace

import pytest

from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SideFiles
from reshard.containers import unpickle
from reshard.containers.documents import yaml_document
from reshard.errors import InputError
from reshard.families.registry import family_expressing
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.layout import read_layout
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.run_config import read_run_config, run_config_args
from reshard.formats.megatron.args.write import megatron_args
from reshard.formats.megatron.evidence import Evidence
from reshard.formats.megatron.from_settings import from_settings
from reshard.layout import Layout
from reshard.storage.local import LocalStore
from tests.formats.megatron.archs import DENSE, LATENT, MOE, YARN
from tests.support import golden

# As megatron-core 0.9's Megatron-LM names them, with its defaults for what a script leaves out.
OLD = {
    "encoder_num_layers": 4,
    "num_layers": None,
    "hidden_size": 24,
    "ffn_hidden_size": 88,
    "num_attention_heads": 12,
    "group_query_attention": False,
    "num_query_groups": 1,
    "kv_channels": None,
    "max_position_embeddings": 64,
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": True,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "vocab_size": None,
    "padded_vocab_size": 384,
    "num_experts": 8,
    "moe_router_topk": 2,
}


def saved_args(folder):
    if path := next(folder.glob("torch_dist/*/run_config.yaml"), None):
        return run_config_args(yaml_document(path.read_bytes(), path.name), path.name)
    with zipfile.ZipFile(next(folder.glob("torch_dist/*/common.pt"))) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return unpickle.fields(unpickle.loads(data, "common.pt")["args"])


@pytest.mark.parametrize("name", [name for name in golden.NAMES if "swift" not in name])
def test_real_checkpoints_agree_with_their_twins_config(name, tmp_path):
    folder = golden.unpack(name, tmp_path)
    arch, config = read_arch(saved_args(folder)), json.loads((folder / "hf/config.json").read_text())
    rope = dict(config["rope_parameters"])
    assert (arch.rope_theta, arch.rope_fraction) == (rope.pop("rope_theta"), rope.pop("partial_rotary_factor", 1))
    assert arch.rope_scaling == ({} if rope["rope_type"] == "default" else rope)
    assert (arch.layers, arch.vocab) == (config["num_hidden_layers"], config["vocab_size"])
    assert (arch.kv_heads, arch.top_k) == (config["num_key_value_heads"], config.get("num_experts_per_tok", 0))
    assert (arch.tied, arch.norm_eps) == (config["tie_word_embeddings"], config["rms_norm_eps"])
    assert arch.normalise_top_k == config.get("norm_topk_prob", True)
    sliding = [layer for layer, kind in enumerate(config.get("layer_types", [])) if kind == "sliding_attention"]
    assert (arch.window, list(arch.window_layers)) == (config["sliding_window"] if sliding else 0, sliding)


def test_ms_swift_saves_a_layout_and_no_architecture(tmp_path):
    args = saved_args(golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path))
    assert read_arch(args) is None
    assert conflicts(LATENT, args) == []
    assert read_layout(args) == Layout(ep=2)
    assert read_layout({}) is None


def test_old_spellings_and_defaults():
    arch = read_arch(OLD)
    assert (arch.layers, arch.kv_heads, arch.head_dim, arch.vocab, arch.norm_eps) == (4, 12, 2, 384, 1e-5)
    assert (arch.moe_layers, arch.expert_ffn, arch.rope_theta) == ((0, 1, 2, 3), 88, 10000)


@pytest.mark.parametrize(("saved", "layers"), [(2, (0, 2)), ("([0]*1+[1])*2", (1, 3)), ([0, 0, 0, 1], (3,))])
def test_forms_of_moe_layer_freq(saved, layers):
    assert read_arch(OLD | {"moe_layer_freq": saved}).moe_layers == layers


def test_a_vocab_size_that_padding_cannot_explain_cuts_no_rows():
    assert read_arch(OLD | {"vocab_size": 301}).vocab == 301
    assert read_arch(OLD | {"vocab_size": 100}).vocab == 384


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalization", "LayerNorm"),
        ("position_embedding_type", "learned_absolute"),
        ("swiglu", False),
        ("rotary_interleaved", True),
        ("moe_mlp_glu_interleave_size", 32),
        ("activation_func_clamp_value", 10.0),
        ("softmax_type", "off-by-one"),
        ("window_size", (4, 4)),
        ("moe_router_load_balancing_type", "sinkhorn"),
    ],
)
def test_another_kind_of_model_has_no_family_and_contradicts_a_config(name, value):
    args = megatron_args(MOE) | {name: value}
    model = from_settings(SavedRun(args), Evidence("megatron", list), SideFiles(), "run")
    assert model.family_name is None
    with pytest.raises(InputError, match=f"{name}=.*--like"):
        model.require("hf")
    with pytest.raises(InputError, match=name):
        conflicts(MOE, args)


@pytest.mark.parametrize("name", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_zero_centred_norms_contradict_a_family_without_them(name):
    args = megatron_args(MOE) | {name: True}
    assert name in conflicts(MOE, args)[0]
    assert family_expressing(read_arch(args)) is None


def test_half_an_architecture_asks_for_like():
    with pytest.raises(InputError, match=r"lack norm_epsilon.*--like"):
        read_arch(OLD | {"layernorm_epsilon": None})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_layers", 10**12),
        ("hidden_size", "24"),
        ("hidden_size", unpickle.Inert()),
        ("norm_epsilon", float("nan")),
        ("window_size", "7,0"),
        ("moe_layer_freq", [1, 0]),
        ("moe_layer_freq", "[1]*99999*99999"),
        ("moe_layer_freq", "print('ran') or [1]*4"),
    ],
)
def test_a_damaged_value_is_named(name, value, capsys):
    with pytest.raises(InputError, match=f"saved {name} is"):
        read_arch(megatron_args(MOE) | {name: value})
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"rope_theta": 5e5},
            "rope_theta is 500000.0 in the config but 10000.0 in the checkpoint (Megatron's rotary_base",
        ),
        ({"norm_eps": 1e-5}, "rms_norm_eps is 1e-05"),
        ({"normalise_top_k": False}, "norm_topk_prob"),
        ({"rope_scaling": YARN}, "rope_scaling's rope_type is 'yarn' in the config but 'default'"),
        ({"attention_scale": 0.1}, "softmax_scale"),
    ],
)
def test_a_conflict_is_named(changes, words):
    [phrase] = conflicts(replace(MOE, **changes), megatron_args(MOE))
    assert words in phrase


def test_yarn_is_compared_setting_by_setting():
    saved = megatron_args(replace(LATENT, rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}))
    same = YARN | {"mscale": 1, "mscale_all_dim": 1, "beta_fast": 1.0}  # Megatron-LM saves no beta_fast
    assert conflicts(replace(LATENT, rope_scaling=same), saved) == []
    assert "factor is 4.0" in conflicts(replace(LATENT, rope_scaling=same | {"factor": 4}), saved)[0]
    assert "mscale" in conflicts(replace(LATENT, rope_scaling=YARN), saved)[0]


def test_differences_that_change_no_result_are_no_conflict():
    other = replace(MOE, vocab=999, max_positions=8, mtp_layers=2, ffn=7, groups=3, top_groups=3)
    assert conflicts(other, megatron_args(MOE)) == []
    windowed = replace(DENSE, window=32, window_layers=(0, 1, 2, 3))
    assert conflicts(windowed, megatron_args(DENSE) | {"seq_length": 32}) == []
    assert "sliding_window" in conflicts(windowed, megatron_args(DENSE) | {"seq_length": 33})[0]


def test_a_pipeline_layout_saved_as_lists():
    lists = [["embedding", "decoder"], ["decoder", "mtp", "loss"]]
    args = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2, "pipeline_model_parallel_layout": lists}
    assert read_layout(args).pipeline_layout == "Et|tmL"


def test_a_run_config_is_only_data(tmp_path):
    text = f"model:\n  num_layers: 3\n  hook: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    assert run_config_args(yaml_document(text.encode(), "run_config.yaml"), "run_config.yaml")["num_layers"] == 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", [b"model: [", b"\xff\xfe\x00", b"", b"model: 3", b"[" * 5000])
def test_a_damaged_run_config_is_named(text, tmp_path):
    (tmp_path / "run_config.yaml").write_bytes(text)
    store = LocalStore(str(tmp_path))
    with pytest.raises(InputError, match=r"run_config\.yaml"):
        run_config_args(read_run_config(store, store.files()), "run_config.yaml")
