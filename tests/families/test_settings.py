"""Every key of a config is mapped, harmless or named. transformers' classes and logits are the judges."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

from reshard.errors import InputError
from reshard.families import Family, fields, names, unmapped
from reshard.families.family import Field
from reshard.families.registry import family_of
from tests.support import peers, tiny, tiny_vision

IDS = torch.randint(3, 260, (1, 24), generator=torch.Generator().manual_seed(0))
ABSENT = object()
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, ORIGINAL: 16}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Changes that the classes' own fields do not suggest: keys of other families, and keys that only make sense together.
ELSEWHERE = [
    *({"is_causal": value} for value in (False, None, True)),
    *({"partial_rotary_factor": value, "rope_parameters": {"rope_theta": 50000.0}} for value in (0.25, None)),
    {"sliding_window": 5},
    {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1, "layer_types": ABSENT},
    {"sliding_window": 5, "use_sliding_window": True, "layer_types": ABSENT, "max_window_layers": ABSENT},
    {"sliding_window": 5, "use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
    {"use_qk_norm": False},
    {"norm_topk_prob": False},
    {"rope_interleaved": True},
    {"rope_parameters": {}},
]
SCALINGS = [
    {"rope_parameters": LLAMA3},
    {"rope_parameters": LLAMA3 | {ORIGINAL: 8}, ORIGINAL: 32},
    {"rope_parameters": YARN | {"factor": None}},
    {"rope_parameters": YARN | {"factor": 1.0, "attention_factor": 1.5}},
    {"rope_parameters": YARN | {"truncate": None, "beta_fast": 0, "low_freq_factor": 3.0}},
    {"rope_parameters": YARN, "rope_scaling": {"type": "linear", "factor": 2.0}},
]
WORDS = {"hidden_act": "gelu", "topk_method": "group_limited_greedy", "projector_hidden_act": "relu"}
# These reach Megatron's arguments, and these logits cannot show them.
UNSEEN = ("max_positions", "mtp_layers", "ffn", "tied", "image_settings", "vision")
# Keys that reshard heeds, and whose change these logits do not show: they act on longer prompts, are stored in a
# tensor too, cancel in a norm, or count only in the release's own code.
UNSHOWN = {
    **dict.fromkeys(("bridge_glm_moe_dsa", "swift_deepseek_v32", "bridge_glm5_next"), "is_causal"),
    **dict.fromkeys(("bridge_qwen4_exp", "swift_qwen4_moe"), "is_causal seed split_ngram_parts"),
    "swift_llama4": "attention_chunk_size attn_temperature_tuning",
    "bridge_muse_spark": "routed_scaling_factor",
    "bridge_deepseek_v4": "n_shared_experts norm_topk_prob index_topk",
    "bridge_beam": "norm_topk_prob",
    "bridge_step3p7": "swiglu_limits swiglu_limits_shared",
    "bridge_gemma4_31b": "use_double_wide_mlp",  # Bridge's keys follow it, though no layer is wider
}
OWN_CODE = {"bridge_mimo_v2_flash": [{"rms_norm_eps": ABSENT}]}  # which reads layernorm_epsilon


def classes(config):
    yield "", type(config)
    yield from ((key, type(getattr(config, key))) for key in config.sub_configs if getattr(config, key) is not None)


def other_values(name, value):
    if isinstance(value, bool):
        return [not value, None, ABSENT]
    if isinstance(value, int | float):
        return [
            value + 1 if isinstance(value, int) else value * 1000 + 0.5 if value < 1e-3 else value / 8,
            None,
            ABSENT,
        ]
    return [WORDS[name]] if name in WORDS else [3] if value is None else [None, ABSENT]


def aliased(kind, config, part):
    """A change of each field under its other name, where the config does not use that."""
    held = config[part] if part else config
    for alias, name in kind.attribute_map.items():
        if part != "vision_config" and alias not in held and type(held.get(name)) is int:
            yield {alias: held[name] + 1}


def changed(config, part, change):
    config = copy.deepcopy(config)
    held = config[part] if part else config
    held.update(copy.deepcopy({key: value for key, value in change.items() if value is not ABSENT}))
    for key in (key for key, value in change.items() if value is ABSENT):
        held.pop(key, None)
    return config


def read(config):
    return family_of(config).read(config)


def computed(arch):
    """Without the fields that these logits cannot show."""
    ungrouped = {"groups": 1, "top_groups": 1} if arch.groups == arch.top_groups else {}
    return dataclasses.replace(arch, **dict.fromkeys(UNSEEN), **ungrouped)


@torch.no_grad()
def logits(config, model, folder):
    """Of the model's weights under this config, or None where transformers cannot run the two together."""
    (folder / "config.json").write_text(json.dumps(config))
    auto = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    try:
        loaded = transformers.AutoConfig.from_pretrained(folder)
        with no_init_weights():
            other = auto.from_config(loaded, dtype=torch.float32, attn_implementation="eager").eval()
        other.load_state_dict(model.state_dict())
        return other(IDS, use_cache=False, return_dict=True).logits
    except Exception:
        return None


def same(a, b):
    return b is not None and torch.allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *tiny_vision.FAMILIES])
def test_every_field_of_transformers_classes_is_classified(name):
    given = tiny_vision.FAMILIES.get(name) or {k: v for k, v in (tiny.BASE | tiny.FAMILIES[name]).items() if v}
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(given))
    full = json.loads(config.to_json_string(use_diff=False))
    for part, kind in classes(config):
        for field in dataclasses.fields(kind):
            (full[part] if part else full).setdefault(field.name, getattr(getattr(config, part, config), field.name))
    assert read(full).unmapped == {}


def misjudged(name, folder, only=None):
    """The changes on which reshard and the logits disagree, and how many could be run."""
    if name in peers.NAMES:
        model = peers.model(peers.unpack(name, folder) / "hf")
    else:
        model = tiny_vision.build(name) if name in tiny_vision.FAMILIES else tiny.build(name)
    base = json.loads(model.config.to_json_string(use_diff=False))
    text = "text_config" if "text_config" in base else ""
    own = [
        (part, {key: value})
        for part, kind in classes(model.config)
        for field in dataclasses.fields(kind)
        if part != "vision_config" and not (key := kind.attribute_map.get(field.name, field.name)).endswith("_config")
        for value in other_values(key, (base[part] if part else base).get(key))
    ]
    others = [(text, change) for change in ELSEWHERE + SCALINGS * (name in ("llama", "deepseek_v3"))]
    others += [("", {"is_causal": False})] * bool(text)
    aliases = [(part, change) for part, kind in classes(model.config) for change in aliased(kind, base, part)]
    usual, wrong, run = logits(base, model, folder), [], 0
    for part, change in only or own + others + aliases:
        config = changed(base, part, change)
        try:
            arch = read(config)
        except InputError:
            continue
        if (found := logits(config, model, folder)) is None:
            continue
        run += 1
        if arch.unmapped:
            heeded = any(unmapped.transformers_heeds(base["model_type"], key) for key in arch.unmapped)
            ignored = not heeded and computed(arch) == computed(read(base))
            right = (part, change) not in own and (same(found, usual) or not ignored)
        elif (part, change) in aliases:
            continue  # reshard reads both names, and the tensors' shapes decide between them
        elif computed(arch) == computed(read(base)):
            right = same(found, usual) or change in OWN_CODE.get(name, ())
        elif same(found, usual):
            right = change.keys() <= set(UNSHOWN.get(name, "").split())
        else:  # the config that says our reading in full must compute the same
            right = text or same(found, logits(family_of(config).write(arch), model, folder))
        wrong += [] if right else [change]
    return wrong, run


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tiny.FAMILIES, *list(tiny_vision.FAMILIES)[1:], *peers.TWINS])
@pytest.mark.sample("llama", "mistral", "deepseek_v3")
def test_the_verdict_on_each_changed_field_agrees_with_the_logits(name, tmp_path):
    wrong, run = misjudged(name, tmp_path)
    assert wrong == [], wrong
    assert run > 30


def test_a_key_wrongly_taken_for_harmless_is_caught(tmp_path, monkeypatch):
    family = family_of({"model_type": "llama"})
    blind = [field for field in family.fields if "causal" not in field.read(tiny.BASE, vars(family.read(tiny.BASE)))]
    monkeypatch.setitem(vars(family), "fields", blind)
    monkeypatch.setattr(unmapped, "HARMLESS", unmapped.HARMLESS | {"is_causal"})
    assert misjudged("llama", tmp_path, [("", {"is_causal": False})]) == ([{"is_causal": False}], 1)


def test_a_key_wrongly_taken_for_ignored_is_caught(tmp_path, monkeypatch):
    change = {"num_experts_per_tok": 1}
    assert misjudged("bridge_ernie4_5_moe", tmp_path, [("", change)]) == ([], 1)
    monkeypatch.setattr(unmapped, "_HEEDED_BY", {})
    assert misjudged("bridge_ernie4_5_moe", tmp_path / "again", [("", change)]) == ([change], 1)


def test_unknown_keys_are_found_at_every_depth():
    config = copy.deepcopy(tiny_vision.FAMILIES["qwen3_vl"]) | {"model_type": "qwen3_vl", "outer": None}
    config["text_config"]["softcap"] = 30.0
    config["text_config"]["rope_parameters"]["twist"] = False
    config["vision_config"]["gate"] = {"kind": "a"}
    wanted = {"outer", "text_config.softcap", "text_config.rope_parameters.twist", "vision_config.gate"}
    assert read(config).unmapped.keys() == wanted


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave"),
        ("mistral", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("llama", {"rope_parameters": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_what_no_format_could_say_is_refused(name, change, words):
    with pytest.raises(InputError, match=words):
        read(tiny.BASE | tiny.FAMILIES[name] | {"model_type": name} | change)


def test_a_fault_in_a_familys_write_is_not_hidden():
    broken = Field(lambda config, _: {}, lambda arch: {"width": arch.widht})
    family = Family("acme", "Acme", (*fields.sizes(64), fields.heads(), fields.rope(), broken), names.DENSE)
    with pytest.raises(AttributeError, match="widht"):
        family.read(tiny.BASE | {"other": 1})


def test_the_keys_that_a_plug_in_reads_count_as_mapped():
    own = (
        fields.key("logit_divisor", "cooling", default=1.0),
        Field(lambda config, _: {"qk_norm": "normed" in config}, lambda arch: {}),
        Field(lambda config, _: {"residual_scale": config["block"]["scale"]}, lambda arch: {}),
    )
    copying = Field(
        lambda c, _: {"embedding_scale": {"boost": 1, **c}["boost"]}, lambda a: {"boost": a.embedding_scale}
    )
    usual = (*fields.sizes(64), fields.heads(), fields.rope())
    config = tiny.BASE | {"cooling": 2.0, "normed": 1, "block": {"scale": 0.5, "new": 1}, "partial_rotary_factor": 0.5}
    arch = Family("acme", "Acme", (*usual, *own), names.DENSE).read(config | {"other": 1})
    assert (arch.unmapped.keys(), arch.rope_fraction) == ({"block.new", "other"}, 0.5)
    assert Family("acme", "Acme", (*usual, copying), names.DENSE).read(tiny.BASE | {"boost": 3}).unmapped == {}
