"""Configs against transformers' own reading of them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import reshard
from reshard.families.registry import family_expressing, family_of
from tests.support import tiny, weights

SIZES = re.compile(r".*_size|num_(hidden_layers|attention_heads|.*experts.*)|n_routed_experts|.*_head_dim|kv_lora_rank")


def full(config):
    return transformers.AutoConfig.for_model(**config).to_dict()


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_an_absent_key_means_what_it_means_to_transformers(name):
    sizes = {key: value for key, value in (tiny.BASE | tiny.FAMILIES[name]).items() if SIZES.fullmatch(key) and value}
    bare = sizes | {"model_type": name, "hidden_size": 64, "num_attention_heads": 32, "num_hidden_layers": 6}
    if name == "deepseek_v3":
        bare["n_routed_experts"] = 16
    assert family_of(bare).read(bare) == family_of(bare).read(full(bare))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_written_config_means_the_same_to_transformers(name):
    config = tiny.build(name).config.to_dict()
    family = family_of(config)
    arch = family.read(config)
    assert family_expressing(arch) is family
    assert family.read(full(family.write(arch))) == arch


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    ],
)
def test_both_spellings_of_rope_agree(scaling):
    old = {key: value for key, value in tiny.BASE.items() if key != "rope_parameters"}
    old |= {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": scaling}
    new = full(old | {"rope_scaling": dict(scaling)})
    assert "rope_scaling" not in new
    assert family_of(old).read(old) == family_of(new).read(new)
    assert family_of(old).read(old).rope_scaling["factor"] == scaling["factor"]


def test_a_package_that_follows_the_docs_adds_a_family(tmp_path):
    page = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text()
    module, project = re.search(r"```python\n(.*?)```", page, re.S)[1], re.search(r"```toml\n(.*?)```", page, re.S)[1]
    import tomllib

    declared = tomllib.loads(project)["project"]
    (tmp_path / "acme_family.py").write_text(module)
    (info := tmp_path / "acme_family-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {declared['name']}\nVersion: 1.0\n")
    groups = declared["entry-points"].items()
    (info / "entry_points.txt").write_text(
        "".join(f"[{g}]\n" + "".join(f"{k} = {v}\n" for k, v in e.items()) for g, e in groups)
    )

    twin, acme = tiny.save(tmp_path / "twin", "qwen3_moe"), tiny.save(tmp_path / "acme", "qwen3_moe")
    renamed = {
        k.replace(".mlp.gate.", ".moe.router.").replace(".mlp.experts.", ".moe.mlps."): v
        for k, v in weights.load(twin).items()
    }
    weights.save(acme, renamed)
    weights.edit_config(acme, model_type="acme_moe", num_local_experts=..., n_experts=4)

    def run(*words, path=tmp_path):
        environment = os.environ | {"PYTHONPATH": str(path)}
        return subprocess.run(
            [sys.executable, "-m", "reshard", *map(str, words)], env=environment, capture_output=True
        ).returncode

    assert run("plan", acme, "--to", "megatron", path=twin) == 2
    assert run("convert", acme, tmp_path / "out", "--to", "megatron", "--ep", "2") == 0
    assert run("verify", twin, tmp_path / "out") == 0


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gpt_oss", "qwen2_moe"])
@pytest.mark.sample("llama", "deepseek_v3")
def test_a_config_with_any_value_spoilt_is_planned_or_refused(name, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "attention_factor": 1.0}
    rope |= {"beta_fast": 32, "original_max_position_embeddings": 64}
    config = full(tiny.BASE | tiny.FAMILIES[name] | {"model_type": name}) | {"rope_parameters": rope}
    path, refused = tmp_path / "config.json", set()
    for holder in (config, rope):
        for key, good in holder.items():
            for junk in ("x", 0, -1, [{}]):
                holder[key] = junk
                path.write_text(json.dumps(config))
                try:
                    reshard.plan(path, "megatron")
                except reshard.InputError:
                    refused.add(key)
            holder[key] = good
    assert refused >= {"hidden_size", "rms_norm_eps", *rope}
