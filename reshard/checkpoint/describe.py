"""Settle a checkpoint's family and architecture, from its own config or from --like."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.gaps import heeded_keys, setting_names
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.checkpoint.tokenizer_files import (
    end_of_text,
    first_disagreement,
    has_other_template,
    lacks_tokens,
    overlaid,
    stated_end,
    stopping_at,
    tokenizer_of,
    with_end,
)
from reshard.checkpoint.tokens import special_ids
from reshard.errors import InputError
from reshard.families.fields import CLASSIFIER, HEAD_BIAS, TOKEN_CLASSIFIER
from reshard.families.registry import family_expressing, family_of, nearest_family
from reshard.families.rope import depends_on_context
from reshard.gaps import Gap
from reshard.model import STORAGE_ONLY, Arch

TEXT_PARTS = ("text_config", "llm_config")  # where a vision-language config keeps the language model's keys
_CONTEXT = "max_position_embeddings"
_FREE_TO_DIFFER = ("max_positions", "mtp_layers")


def describe(
    own: SideFiles, like: SideFiles | None, outdated: Callable[[Arch], Iterable[str]] = lambda _: ()
) -> Description | None:
    """None if neither has a config. Files of --like replace the checkpoint's own, if the two configs agree.

    `outdated` gives the fields in which the checkpoint contradicts its own config. --like is free to correct those.
    """
    files = own if like is None else overlaid(own, like)
    config = files.config()
    if config is None:
        return None
    family = family_of(config)
    model = Description(family, family.read(config), config, files, has_own_config=like is None or CONFIG not in like)
    if like is not None and tokenizer_of(own) and tokenizer_of(like):
        model = _with_either_tokenizer(model, own, like)
    if like is None or (first := own.config()) is None:
        return model
    arch = model.arch
    saved = family_of(first).read(first)
    free = {name: arch.get(name) for name in (*_FREE_TO_DIFFER, *outdated(saved))}
    if (held := saved.replace(free)) != arch:
        theirs = family.write(arch)
        ours = family_of(first).write(held)
        differing = [k for k in ours | theirs if theirs.get(k) != ours.get(k)]
        listed = "; ".join(f"{k} is {theirs.get(k)!r}, not {ours.get(k)!r}" for k in differing)
        raise InputError(
            f"The config of --like is not this checkpoint's: {listed or 'their sizes differ'}. "
            "Leave --like out, or give the model that these weights belong to."
        )
    model = _with_unknown_keys_of_like(model, Description(family_of(first), saved, first, own))
    if arch.max_positions != saved.max_positions and depends_on_context(arch.rope_scaling):
        return with_gap(
            model,
            _CONTEXT,
            f"The config of --like changes {_CONTEXT} from {saved.max_positions} to {arch.max_positions}, "
            f"and {arch.rope_scaling['rope_type']} RoPE scaling is computed from it, so the model's outputs change.",
        )
    return with_context(model, saved.max_positions)


def _with_unknown_keys_of_like(model: Description, own: Description) -> Description:
    """A gap for each unknown key that the two configs differ in, unless nothing reads it."""
    before = own.arch.unmapped
    after = model.arch.unmapped
    heeded = {*heeded_keys(own), *heeded_keys(model)}
    replaces = "The config of --like replaces the checkpoint's own, and differs from it in"
    ignored = []
    for key in {**before, **after}:
        if before.get(key) == after.get(key):
            continue
        if key in heeded:
            model = with_gap(model, key[:80], f"{replaces} {key[:80]!r}, which may change the model.")
        else:
            ignored.append(key)
    if ignored:
        return with_warning(model, f"{replaces} {setting_names(ignored)}, which transformers does not read.")
    return model


def _with_either_tokenizer(model: Description, own: SideFiles, like: SideFiles) -> Description:
    """That of --like, unless it lacks some of the checkpoint's tokens."""
    vocab = model.arch.vocab
    if disagreement := first_disagreement(own, like):
        raise InputError(
            f"The tokenizer of --like is not this checkpoint's: {disagreement}. To keep the checkpoint's, give --like "
            f"only the {CONFIG}. If the weights were trained with that of --like, move the checkpoint's tokenizer "
            "files away."
        )
    notes: list[str] = []
    if lacks_tokens(own, model.side_files, vocab):
        files = overlaid(model.side_files, tokenizer_of(own), processor=bool(model.arch.vision))
        model = with_warning(
            model, "The tokenizer of --like lacks some of the checkpoint's tokens, so its own was kept."
        )
        model, notes = with_end(model._replace(side_files=files), like, "checkpoint's")
    elif (end := stated_end(own, vocab)) is not None and end != end_of_text(model.side_files, vocab):
        model, notes = stopping_at(model, end, "checkpoint's")
    if has_other_template(own, model.side_files):
        notes.append(
            "The chat template of --like replaces the checkpoint's own. "
            f"To keep the checkpoint's, give --like only the {CONFIG}."
        )
    for note in notes:
        model = with_warning(model, note)
    return model


def with_warning(model: Description, warning: str) -> Description:
    return model._replace(warnings=tuple(dict.fromkeys((*model.warnings, warning))))


def with_gap(model: Description, name: str, sentence: str) -> Description:
    return model._replace(gaps=(*model.gaps, Gap(name, sentence)))


def with_context(model: Description, positions: int) -> Description:
    """Let the config allow as many positions as the checkpoint was made for."""
    arch = model.arch
    if not arch.layers or positions <= arch.max_positions:
        return model
    longer = with_text_keys(model, **{_CONTEXT: positions})
    # Some scalings are computed from that key, to reach beyond it. Raising it would change the outputs.
    if depends_on_context(arch.rope_scaling) or longer.arch != arch.replace({"max_positions": positions}):
        return model
    return with_warning(
        longer, f"{_CONTEXT} was raised from {arch.max_positions} to {positions}, which the checkpoint was made for."
    )


def with_token_ids(model: Description, saved: dict[str, Any]) -> Description:
    """For a config that has none: the ids of the tokenizer that it travels with, or else those that the run saved."""
    ids = special_ids(model.side_files, model.arch.vocab)
    for key, value in saved.items():
        numbers = value if isinstance(value, list) and key == "eos_token_id" else [value]
        if ids.get(key) is None and numbers and all(type(n) is int and 0 <= n < model.arch.vocab for n in numbers):
            ids[key] = value
    return model._replace(config=model.config | ids)


def made_from(model: Description, origin: str) -> str:
    """The warning for a config that reshard wrote."""
    endless = model.arch.layers and model.config.get("eos_token_id") is None
    return (
        f"The {model.family.model_type} config was made from {origin}. "
        + ("The token that ends a text is not recorded, so generation will not stop at it. " if endless else "")
        + "Give --like HF_DIR for the original config and side files."
    )


def describe_arch(arch: Arch, side_files: SideFiles, where: str, name_of: Callable[[str], str] = str) -> Description:
    """For a checkpoint that states its architecture, but has no config. `name_of` gives a field's saved name."""
    family = family_expressing(arch)
    if family is None:
        near, lacking = nearest_family(arch)
        raise InputError(
            f"No family that reshard knows has the architecture saved in {where}: the nearest, {near.model_type}, "
            f"differs in {', '.join(map(name_of, lacking))}. If it has a Hugging Face model, give that with --like."
        )
    config = family.write(arch)
    return Description(family, family.read(config), config, side_files)


def with_mtp(model: Description, count: int) -> Description:
    """The description for this many MTP layers: the tensors outrank the config."""
    if count == model.arch.mtp_layers:
        return model
    arch = dataclasses.replace(model.arch, mtp_layers=count)
    config = dict(model.config)
    before = model.family.write(model.arch)
    for name, value in model.family.write(arch).items():
        part, _, key = name.rpartition(".")
        if value != before.get(name):
            config |= {part: config[part] | {key: value}} if isinstance(config.get(part), dict) else {key: value}
    return model._replace(arch=arch, config=config)


def as_classifier(model: Description, labels: int, bias: bool = False) -> Description:
    """Of transformers' classes, only the one that scores each token can have a bias."""
    config = dict(model.config)
    if labels != model.arch.labels:
        names = {str(label): f"LABEL_{label}" for label in range(labels)}
        config |= {"id2label": names, "label2id": {name: int(label) for label, name in names.items()}}
    by_token = bias or any(str(name).endswith(TOKEN_CLASSIFIER) for name in config.get("architectures") or ())
    if by_token and bias != config.get(HEAD_BIAS, True):
        config[HEAD_BIAS] = bias
    stem = model.family.architecture.rpartition("For")[0]
    return with_config(model, config | {"architectures": [stem + (TOKEN_CLASSIFIER if by_token else CLASSIFIER)]})


def with_head(model: Description, labels: int, bias: bool) -> Description:
    """The description for this value head. A critic's config is often its policy's, so the tensors outrank it."""
    if (labels, bias) == (model.arch.labels, model.arch.head_bias):
        return model
    model = as_classifier(model, labels, bias)
    return with_warning(
        model,
        f"The output layer gives {labels} value{'s' * (labels > 1)} and has {'a' if bias else 'no'} bias, which the "
        f"config did not say. It now describes that, as a {model.config['architectures'][0]}.",
    )


def with_config(model: Description, config: dict[str, Any]) -> Description:
    """What only the checkpoint shows outranks a config."""
    stored = {name: model.arch.get(name) for name in ("mtp_layers", "rope_fraction", "keyed", *STORAGE_ONLY)}
    return model._replace(arch=model.family.read(config).replace(stored), config=config)


def with_text_keys(model: Description, **changes: Any) -> Description:
    """Change the language model's keys, wherever the config keeps them."""
    config = dict(model.config)
    nested = [key for key in TEXT_PARTS if isinstance(config.get(key), dict)]
    config |= {key: config[key] | changes for key in nested}
    return with_config(model, config | {key: value for key, value in changes.items() if key in config or not nested})
