"""Settle a checkpoint's family and architecture, from its own config or from --like."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reshard import gap_names
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.gaps import heeded_keys, setting_names
from reshard.checkpoint.guess import family_in, with_guess_of
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.checkpoint.tokenizer import END_ID, Tokenizer
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.config import ModelConfig, flattened
from reshard.errors import InputError
from reshard.families.fields import CLASSIFIER, HEAD_BIAS, TOKEN_CLASSIFIER
from reshard.families.registry import family_expressing, nearest_family
from reshard.families.rope import depends_on_context
from reshard.gaps import Gap
from reshard.model import OUTRANK_A_CONFIG, Arch

_CONTEXT = "max_position_embeddings"
_FREE_TO_DIFFER = ("max_positions", "mtp_layers")


def describe(
    carried: SideFiles, like: SideFiles | None, outdated: Callable[[Arch], Iterable[str]] = lambda _: ()
) -> Description | None:
    """The model that the checkpoint's files and those of --like describe, or None if neither has a config.

    Files of --like replace the checkpoint's own, if the two configs agree. `outdated` gives the fields in which the
    checkpoint contradicts its own config. --like is free to correct those.
    """
    if like is None:
        return _of_files(carried)
    carried = with_guess_of(carried, like)
    model = _of_files(carried | like)
    if model is None:
        return None
    model = model._replace(has_own_config=CONFIG not in like)
    model = with_either_tokenizer(model, carried, like)
    original = _of_files(carried)
    if original is None:
        return model
    free = [*_FREE_TO_DIFFER, *outdated(original.arch)]
    if not original.arch.mtp_layers:
        free += mtp_fields(model.arch, original.arch)
    _require_same_model(model, original, free)
    _require_same_guessed_keys(model, original)
    model = _with_unknown_keys_of_like(model, original)
    return _with_context_of_like(model, original.arch.max_positions)


def with_either_tokenizer(model: Description, carried: SideFiles, like: SideFiles) -> Description:
    """The model with the checkpoint's files and those of --like, and with the tokenizer that suits its weights."""
    model, notes = choose_tokenizer(carried, model.arch, like=like).applied_to(model)
    for note in notes:
        model = with_warning(model, note)
    return model


def _of_files(files: SideFiles) -> Description | None:
    config = files.config()
    if config is None:
        return None
    family = family_in(files)
    return Description(family, family.read(config), config, files, has_own_config=True)


def _require_same_model(like: Description, original: Description, free: Iterable[str]) -> None:
    """Refuse a config of --like that differs from the checkpoint's in any but the `free` fields."""
    expected = original.arch.replace({name: like.arch.get(name) for name in free})
    if expected == like.arch:
        return
    given = like.family.write(like.arch)
    wanted = original.family.write(expected)
    differing = [key for key in wanted | given if given.get(key) != wanted.get(key)]
    listed = "; ".join(f"{key} is {given.get(key)!r}, not {wanted.get(key)!r}" for key in differing)
    raise InputError(
        f"The config of --like is not this checkpoint's: {listed or 'their sizes differ'}. "
        "Leave --like out, or give the model that these weights belong to."
    )


def _require_same_guessed_keys(like: Description, original: Description) -> None:
    """A borrowed family does not read these keys from the config, so equal architectures say nothing of them."""
    guess = like.family.guess
    if guess is None:
        return
    given = like.config | flattened(like.config)
    saved = original.config | flattened(original.config)
    if differing := [key for key in {*guess.judged, *guess.resolved} if given.get(key) != saved.get(key)]:
        raise InputError(
            f"The config of --like differs from this checkpoint's in {setting_names(sorted(differing))}. "
            "Leave --like out, or give the model that these weights belong to."
        )


def _with_unknown_keys_of_like(model: Description, original: Description) -> Description:
    """Add a gap for each unknown key that the two configs differ in, or a warning if nothing reads it."""
    before = original.arch.unmapped
    after = model.arch.unmapped
    heeded = {*heeded_keys(original), *heeded_keys(model)}
    replaces = "The config of --like replaces the checkpoint's own, and differs from it in"
    ignored = []
    for key in {**before, **after}:
        if before.get(key) == after.get(key):
            continue
        if key in heeded:
            model = with_gap(model, gap_names.of_setting(key), f"{replaces} {key[:80]!r}, which may change the model.")
        else:
            ignored.append(key)
    if ignored:
        return with_warning(model, f"{replaces} {setting_names(ignored)}, which transformers does not read.")
    return model


def _with_context_of_like(model: Description, saved_positions: int) -> Description:
    """Keep the longer of the two contexts, or add a gap where the length changes what the model computes."""
    arch = model.arch
    if arch.max_positions != saved_positions and depends_on_context(arch.rope_scaling):
        return with_gap(
            model,
            gap_names.MAX_POSITION_EMBEDDINGS,
            f"The config of --like changes {_CONTEXT} from {saved_positions} to {arch.max_positions}, "
            f"and {arch.rope_scaling['rope_type']} RoPE scaling is computed from it, so the model's outputs change.",
        )
    return with_context(model, saved_positions)


def with_warning(model: Description, warning: str) -> Description:
    return model._replace(warnings=tuple(dict.fromkeys((*model.warnings, warning))))


def with_gap(model: Description, name: gap_names.Name, sentence: str) -> Description:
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
    """Give a config that has no token ids those of its tokenizer, or else those that the run saved."""
    vocab = model.arch.vocab
    ids = Tokenizer(model.side_files).special_ids(vocab)
    for key, value in saved.items():
        if ids.get(key) is None and _names_rows(key, value, vocab):
            ids[key] = value
    return model._replace(config=model.config | ids)


def _names_rows(key: str, value: Any, vocab: int) -> bool:
    """Whether a saved value is an id that the model has. Only the end of text may be a list of them."""
    numbers = value if isinstance(value, list) and key == END_ID else [value]
    return bool(numbers) and all(type(number) is int and 0 <= number < vocab for number in numbers)


def made_from(model: Description, origin: str) -> str:
    """The warning for a config that reshard wrote."""
    sentences = [f"The {model.family.model_type} config was made from {origin}."]
    if model.arch.layers and model.config.get(END_ID) is None:
        sentences.append("The token that ends a text is not recorded, so generation will not stop at it.")
    sentences.append("Give --like HF_DIR for the original config and side files.")
    return " ".join(sentences)


def describe_arch(arch: Arch, side_files: SideFiles, where: str, name_of: Callable[[str], str] = str) -> Description:
    """Describe a checkpoint that states its architecture, but has no config. `name_of` gives a field's saved name."""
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
    return with_fields(model, {"mtp_layers": count})


def mtp_fields(one: Arch, other: Arch) -> list[str]:
    """The settings of MTP layers that either has."""
    return [name for name in {**one.block_fields, **other.block_fields} if name.startswith("mtp.")]


def with_fields(model: Description, values: Mapping[str, Any]) -> Description:
    """The description with these fields of its architecture, and with those keys of its config that they change."""
    arch = model.arch.replace(values)
    before = model.family.write(model.arch)
    after = model.family.write(arch)
    changes = {name: value for name, value in after.items() if value != before.get(name)}
    return model._replace(arch=arch, config=ModelConfig(model.config).with_written(changes))


def as_classifier(model: Description, labels: int, bias: bool = False) -> Description:
    """The model with a head for these labels. Only transformers' class that scores each token can have a bias."""
    config = dict(model.config)
    if labels != model.arch.labels:
        names = {str(label): f"LABEL_{label}" for label in range(labels)}
        config |= {"id2label": names, "label2id": {name: int(label) for label, name in names.items()}}
    by_token = bias or any(str(name).endswith(TOKEN_CLASSIFIER) for name in config.get("architectures") or ())
    if by_token and bias != config.get(HEAD_BIAS, True):
        config[HEAD_BIAS] = bias
    stem = model.family.architecture.rpartition("For")[0]
    ending = TOKEN_CLASSIFIER if by_token else CLASSIFIER
    config["architectures"] = [stem + ending]
    return with_config(model, config)


def with_head(model: Description, labels: int, bias: bool) -> Description:
    """The description for this value head. A critic's config is often its policy's, so the tensors outrank it."""
    if (labels, bias) == (model.arch.labels, model.arch.head_bias):
        return model
    model = as_classifier(model, labels, bias)
    values = "values" if labels > 1 else "value"
    article = "a" if bias else "no"
    return with_warning(
        model,
        f"The output layer gives {labels} {values} and has {article} bias, which the config did not say. "
        f"It now describes that, as a {model.config['architectures'][0]}.",
    )


def with_config(model: Description, config: dict[str, Any]) -> Description:
    """The model that this config describes, but for what only the checkpoint shows."""
    shown = {name: model.arch.get(name) for name in OUTRANK_A_CONFIG}
    return model._replace(arch=model.family.read(config).replace(shown), config=config)


def with_text_keys(model: Description, **changes: Any) -> Description:
    """Change the language model's keys, wherever the config keeps them."""
    return with_config(model, ModelConfig(model.config).with_language_keys(changes))
