"""Work out which model a Megatron checkpoint holds: from --like, the config that it carries, or its own args."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import LETTERS, SavedArgs
from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.describe import (
    as_classifier,
    describe,
    describe_arch,
    made_from,
    with_context,
    with_head,
    with_mtp,
    with_token_ids,
    with_warning,
)
from reshard.checkpoint.outline import NoArchitectureError, Outline
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import DUMMY_HEADS_DROPPED, Inventory
from reshard.checkpoint.tokenizer import SPECIAL_IDS, Tokenizer
from reshard.checkpoint.tokenizer.choice import changed_end, choose_tokenizer, stopping_at
from reshard.checkpoint.vocabulary import Embedding, keep_tokens
from reshard.config import ModelConfig
from reshard.containers import unpickle
from reshard.containers.blob import Blob
from reshard.containers.documents import yaml_document
from reshard.errors import InputError
from reshard.families.registry import family_expressing, family_of
from reshard.formats.megatron import builds, familyless
from reshard.formats.megatron.args import bridge, mup
from reshard.formats.megatron.args import read as saved
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.args.origin import is_untrained, origin
from reshard.formats.megatron.args.refused import refuse_unsupported
from reshard.formats.megatron.args.run_config import RUN_CONFIG, run_config_args
from reshard.formats.megatron.folder import SIDE_FILES
from reshard.formats.megatron.keys import names_for_messages
from reshard.formats.megatron.padding import require_rows, unsaved_tokens, with_trained_rows
from reshard.formats.megatron.params import EMBEDDING, OUTPUT, OUTPUT_BIAS, Params
from reshard.formats.megatron.towers.internvit import guess_vit
from reshard.loaders import Build
from reshard.model import Arch, Shape, logical_tensors, matrix
from reshard.storage import FileInfo, Reader


class Evidence(NamedTuple):
    """What the tensors show."""

    mtp_layers: int
    vocab_rows: int  # 0 if unknown
    tower: Mapping[str, Shape]
    tp: int = 1  # how many ranks share the tower's shapes
    embedding: Sequence[tuple[int, Blob]] = ()  # its chunks, each with its first row
    keys: Collection[str] = ()
    head: tuple[int, bool] = (0, False)  # an output layer's rows, if they are fewer than the embedding's, and its bias


def head_of(shapes: Mapping[str, Shape]) -> tuple[int, bool]:
    rows, tokens = (matrix(shapes.get(key, (0,)))[0] for key in (OUTPUT, EMBEDDING))
    return rows * (rows < tokens), OUTPUT_BIAS in shapes


class Identity(NamedTuple):
    model: Description
    args: dict[str, Any]
    iteration: int
    warnings: list[str]
    run_config: dict[str, Any]  # one that lies beside full args


def saved_args(store: Reader, files: Mapping[str, FileInfo], common: Mapping[str, Any]) -> dict[str, Any]:
    args = unpickle.fields(common.get("args"))
    if "num_layers" not in args and RUN_CONFIG in files:
        text = store.read(RUN_CONFIG, 0, *files[RUN_CONFIG])
        args |= run_config_args(text, store.name(RUN_CONFIG))
    return as_gpt(args)


def identify(
    store: Reader, files: Mapping[str, FileInfo], common: Mapping[str, Any], reading: ReadOptions, evidence: Evidence
) -> Identity:
    args = saved_args(store, files, common)
    mtp = evidence.mtp_layers
    run = SideFiles.among(store, files, "tokenizer/")
    carried = SideFiles.among(store, files, SIDE_FILES)
    carried = carried or reading.beside()
    value_head = evidence.head[0] == 1 or all(evidence.head)  # any other may be a damaged output layer
    if value_head and args.get("task_type") != "seq_cls" and "untie_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = True  # it has taken the place of a tied one
    own = choose_tokenizer(carried, run=run).files

    def outdated(arch: Arch) -> list[str]:
        heeded = bridge.without_own_settings(args, family_of(own.config() or {}))
        if not arch.layers:
            return []
        free = [*saved.contradicted(arch, heeded)]
        if Tokenizer(own).count > arch.vocab:
            free.append("vocab")
        if args.get(mup.ON):  # several configs describe one muP run, and each is held against its settings
            free += mup.FIELDS
        return free

    model = describe(own, reading.like, outdated)
    made = model is None
    model = model or from_settings(args, evidence, own, store)
    if made and model.family.in_core and model.arch.layers and not (model.family_name and "_target_" in args):
        model = _built_as_saved(model, bool(args.get(LETTERS)))
    iteration = common.get("iteration")
    beside = _run_config_beside(store, files, common)
    iteration = iteration if type(iteration) is int else 0
    if model.family_name is None:
        require_rows(model, evidence.vocab_rows, {}, store.url)
        model = model._replace(origin=familyless.origin(args, beside, _run_config(store, files)))
        return Identity(model, args, iteration, [], beside)
    args = bridge.without_own_settings(args, model.family)
    labels = args.get("num_labels") if args.get("task_type") == "seq_cls" else None
    declared = labels if type(labels) is int and 0 < labels < 2**20 else 0  # ms-swift names the causal base
    if not made and model.arch.layers:
        whose = "of --like" if reading.like is not None else f"in {store.name(SIDE_FILES)}"
        model = _held_to(with_head(model, *evidence.head) if value_head and not declared else model, args, whose)
    embedding = Embedding(store, evidence.embedding)
    model = keep_tokens(model, embedding, run, carried, reading.like)
    model = with_trained_rows(model, embedding, evidence.vocab_rows, args)
    if iteration or "_target_" not in args:  # until Bridge trains a model, its length can be a mere default
        model = with_context(model, saved.trained_context(args))
    warnings: list[str] = []
    if model.side_files.config() is None:
        model = with_token_ids(model, _saved_ids(args))
        source = (
            "the tower's shapes" if not model.arch.layers else f"Megatron's settings, with {model.arch.vocab} tokens"
        )
        warnings.append(made_from(model, source))
    elif run and not _has_eos(model):
        model = with_token_ids(model, {key: model.config.get(key) for key in SPECIAL_IDS})
    elif run and not Tokenizer(reading.like or SideFiles()):
        model, warnings = stopping_at(model, changed_end(carried, model.side_files, model.arch.vocab, "run's"))
    if declared and not model.arch.labels:
        model = as_classifier(model, declared)
    if value_head or 0 < evidence.head[0] == model.arch.labels:
        model = with_head(model, *evidence.head)
    warnings += model.warnings
    if mtp and "mtp.proj" not in model.family.names:
        if reading.keep_mtp:
            raise InputError(f"{store.url} has MTP layers, which {model.family.model_type} lacks. Use --mtp drop.")
        mtp = 0
    return Identity(with_mtp(model, mtp), args, iteration, warnings, beside)


def opened(
    format: str,
    store: Reader,
    files: dict[str, FileInfo],
    identity: Identity,
    params: Params,
    inventory: Inventory,
    reading: ReadOptions,
    details: dict[str, str],
    vocab_rows: int,
) -> Checkpoint:
    """The checkpoint, once every key is in the inventory."""
    model = identity.model
    if model.family_name:
        model = _with_origin(model, store, params, identity)
    tensors = inventory.tensors(
        logical_tensors(model.arch), model.family_name or "Megatron", names_for_messages(params), reading.tower
    )
    if reading.drop_dummy_heads:
        for key in dict.fromkeys(replica.key for replica in inventory.replicas if not replica.first_key):
            inventory.drop(key, DUMMY_HEADS_DROPPED)
    return Checkpoint(
        format,
        store,
        files,
        model,
        tensors,
        [replica for replica in inventory.replicas if replica.first_key or not reading.drop_dummy_heads],
        inventory.dropped,
        identity.warnings,
        saved.read_layout(identity.args),
        iteration=identity.iteration,
        encodings=params.encodings(),
        details=details | builds.details(model, params.build),
        settings=identity.args | {"padded_vocab_size": vocab_rows},
    )


def _with_origin(model: Description, store: Reader, params: Params, identity: Identity) -> Description:
    found = origin(model._replace(arch=params.arch), params.build, identity.args, identity.run_config)
    if is_untrained(found, identity.args, store):
        found = found._replace(gaps=(), from_a_run=False)
    return model._replace(origin=found._replace(gaps=(*found.gaps, *unsaved_tokens(model, identity.args))))


def _built_as_saved(model: Description, hybrid: bool) -> Description:
    """A run from scratch goes on in the script that saved it, whichever loader its family would follow."""
    builds = dict.fromkeys((Build(hybrid=hybrid), *model.family.builds))
    return model._replace(family=dataclasses.replace(model.family, builds=tuple(builds)))


def _held_to(model: Description, args: Mapping[str, Any], whose: str) -> Description:
    """Refuse a config that the saved arguments contradict."""
    arch = model.arch
    family = model.family
    mup.require_same(arch, args, whose)
    values = saved.contradicted(arch, args)
    if values.get("norm.zero_centered") and family.in_core and _knows_its_norms(arch):  # the same model, stored so
        return _held_to(model._replace(arch=arch.replace({"norm.minus_one": True})), args, whose)
    wanted = arch.replace(values)
    # No shape depends on the fraction, so a Megatron target can keep one that the family's configs cannot say.
    if list(values) == ["rope_fraction"] and family.write(wanted) == family.write(arch):
        return with_warning(
            model._replace(arch=wanted),
            f"The checkpoint was saved with rotary_percent {values['rope_fraction']}, but transformers' "
            f"{family.model_type} rotates the whole head, whatever partial_rotary_factor says. Only Megatron computes "
            "this model.",
        )
    if not values:
        return model
    remedy = "Give --like a config with the checkpoint's values."
    try:
        nearest = family.read(family.write(wanted))
    except InputError:
        nearest = wanted
    if fixed := [name for name in values if name != "rope_scaling" and nearest.get(name) != values[name]]:
        remedy = (
            f"No {family.model_type} config can change {' or '.join(map(saved.config_name, fixed))}: give --like a "
            "model of the right family, or leave it out."
        )
    raise InputError(
        f"The config {whose} disagrees with the settings that the checkpoint was saved with: "
        f"{'; '.join(saved.conflicts(arch, args))}. {remedy}"
    )


def _knows_its_norms(arch: Arch) -> bool:
    """Whether each is marked as following the model's switch. For any other, adding one would be a guess."""
    held = (weight for block in arch.blocks for weight in block.weights())
    return not arch.vision and all(weight.norm for weight in held if weight.name.endswith("norm"))


def _run_config_beside(store: Reader, files: Mapping[str, FileInfo], common: Mapping[str, Any]) -> dict[str, Any]:
    if RUN_CONFIG in files and "num_layers" in unpickle.fields(common.get("args")):
        with contextlib.suppress(InputError):  # the args describe the model without it
            found = as_gpt(run_config_args(store.read(RUN_CONFIG, 0, *files[RUN_CONFIG]), store.name(RUN_CONFIG)))
            if found.get("position_embedding_type") == "yarn" and not found.get("rotary_scaling_factor"):
                del found["position_embedding_type"]  # Megatron-LM saves YaRN's own settings only among its args
            return found
    return {}


def _run_config(store: Reader, files: Mapping[str, FileInfo]) -> dict[str, Any] | None:
    with contextlib.suppress(InputError):  # the args then describe the model without it
        if RUN_CONFIG in files:
            return unpickle.fields(yaml_document(store.read(RUN_CONFIG, 0, *files[RUN_CONFIG]), store.name(RUN_CONFIG)))
    return None


def _saved_ids(args: Mapping[str, Any]) -> dict[str, Any]:
    null = {"eos_token_id": args.get("null_tokenizer_eod_id"), "pad_token_id": args.get("null_tokenizer_pad_id")}
    ids = null if args.get("tokenizer_type") == "NullTokenizer" else {}
    return ids | {key: args[key] for key in SPECIAL_IDS if args.get(key) is not None}


def _has_eos(model: Description) -> bool:
    return "generation_config.json" in model.side_files or bool(ModelConfig(model.config).values_of("eos_token_id"))


def _with_run_factors(arch: Arch, args: Mapping[str, Any]) -> Arch:
    """With muP's factors as multipliers where a family has those, and else without: an export then folds them."""
    if not args.get(mup.ON):
        return arch
    plain = mup.without(arch)
    multiplied = mup.as_multipliers(plain, args)
    return multiplied if family_expressing(multiplied) else plain


def from_settings(args: Mapping[str, Any], evidence: Evidence, own: SideFiles, store: Reader) -> Description:
    arch = None
    try:
        if not evidence.tower or "_target_" in args:
            arch = saved.read_arch(args, Tokenizer(own).count)
        if arch:
            shown = {field: value for kind in kinds() for field, value in kind.from_keys(evidence.keys)}
            arch = arch.replace(shown | {"mtp_layers": evidence.mtp_layers})
            if config := bridge.saved_config(args, arch):
                return Description(family := family_of(config), family.read(config), config, own)
            if not evidence.tower:
                arch = _with_run_factors(arch, args)
                arch = arch if family_expressing(arch) else arch.replace({"norm.zero_centered": False})
                return _held_to(describe_arch(arch, own, store.url, saved.saved_name), args, "that its settings give")
    except InputError:
        known = evidence.keys, evidence.mtp_layers, evidence.vocab_rows
        if not evidence.tower and (model := familyless.describe(args, *known, own, store.url)):
            return model
        refuse_unsupported(SavedArgs(args), mrope=bool(evidence.tower))  # which says more
        raise
    alone = evidence.tower and "num_layers" not in args and not evidence.vocab_rows
    if alone and (arch := guess_vit(evidence.tower, evidence.tp)):
        return describe_arch(arch, own, store.url, saved.saved_name)
    base = next((args[key] for key in ("model", "hf_model_id") if isinstance(args.get(key), str)), None)

    def stored() -> Outline:
        from reshard.formats.megatron.outline import outline  # it imports the readers, and they import this

        return outline(store, store.files())

    raise NoArchitectureError(store.url, stored, f" It names the base model {base!r}." if base else "")
