"""What both Megatron formats save beside the weights: args, the tracker, and the Hugging Face files."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.gaps import ignored_keys, lost_settings
from reshard.checkpoint.run_state import PADDING_ROWS
from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.checkpoint.target import Contents, OutFile, Target, WriteOptions
from reshard.containers import pickler
from reshard.containers.tracker import TRACKER, iteration_folder
from reshard.formats.megatron import builds, familyless, rng
from reshard.formats.megatron.args import gaps, interleaved, mup, repeated_mtp
from reshard.formats.megatron.args.hybrid import as_built
from reshard.formats.megatron.args.layout import layout_args
from reshard.formats.megatron.args.origin import trained_mark
from reshard.formats.megatron.args.run_config import carried_run_config, run_config_file
from reshard.formats.megatron.args.table import kept_arguments
from reshard.formats.megatron.args.write import megatron_args
from reshard.formats.megatron.folder import SIDE_FILES, written_iteration
from reshard.formats.megatron.optimizer.resuming import resumed_args
from reshard.formats.megatron.parallel import checked_stages
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.rank_table import rank_table
from reshard.gaps import Gap
from reshard.model import Arch

T = TypeVar("T")
USUAL_VOCAB_MULTIPLE = 128
# The only _extra_state that every Transformer Engine release loads: a byte tensor that holds a pickled None.
EXTRA_STATE = pickler.Shared(pickler.tensor("none", "uint8", (4,)))
EXTRA_STATE_RECORD = [("none", b"\x80\x04N.")]
_OF_THE_OLD_JOB = re.compile(
    r"parallel|pipeline|world_size|^(local_)?rank$|^ckpt_|^dist_ckpt|^use_dist_ckpt|^load$|^reshard_"
)


class TargetCommonState:
    """The state that every rank of a target saves alike, and the files around its weights."""

    def __init__(
        self, contents: Contents, writing: WriteOptions, params: Params, ckpt_format: str, te: bool, grouped: bool
    ) -> None:
        self._contents = contents
        self._layout = writing.layout
        self._params = params
        self._same_job = contents.model.origin.from_a_run and not writing.loader
        self._familyless = contents.model.family_name is None
        self.stages = checked_stages(params, writing.layout, te)
        self._details = builds.with_build(FormatDetails(), contents.model, params.build)
        if writing.loader:
            self._details = self._details._replace(loader=writing.loader)
        multiple = writing.vocab_multiple or vocab_multiple(contents.saved_run.args)
        self.vocab_rows = vocab_rows(params.arch.vocab, multiple, writing.layout.tp)
        if contents.training:
            self.vocab_rows = _resumed_rows(contents, writing) or self.vocab_rows
        self.iteration = written_iteration(contents.iteration)
        self.folder = iteration_folder(self.iteration)
        self.dtype = contents.main_dtype
        storage = storage_args(self.dtype, ckpt_format, te, grouped and bool(params.arch.moe_layers))
        interleaved.require_same_cuts(contents.saved_run.args, writing.layout, storage, bool(contents.training))
        self.args = self._args(storage, multiple)

    def _args(self, storage: dict[str, Any], multiple: int) -> dict[str, Any]:
        """The args to save: the source's, under those that this model, layout and storage decide."""
        contents = self._contents
        run = contents.saved_run
        args = _carried(run) | self._model_args() | layout_args(self._layout) | storage
        args |= {"padded_vocab_size": self.vocab_rows, "make_vocab_size_divisible_by": multiple}
        args |= {"no_save_optim": True, "no_save_rng": True}
        if contents.training:
            args |= resumed_args(contents.training)
        if contents.rng:
            args |= rng.target_args(contents.rng, self._layout, run)
        args |= trained_mark(contents.model.origin, run.args)
        if self._details.model_class is not None:
            args[builds.RECORDED] = self._params.build.loader
        return repeated_mtp.by_depths(as_built(args, self._params, self.stages), run.args)

    def _model_args(self) -> dict[str, Any]:
        arch = self._params.arch
        run = self._contents.saved_run
        if self._familyless:
            unknown = _unknown_args(self._contents.model, run)
            copied = {name: value for name, value in unknown.items() if _is_plain(value) or _is_plain_dict(value)}
            return copied | familyless.saved_args(arch)
        args = language_args(self._contents.model, run.args) | kept_args(self._params, run.args)
        if _keeps_mrope(arch, run):
            args["position_embedding_type"] = "mrope"
        return args

    def state(self) -> dict[str, Any]:
        args = pickler.namespace(self.args | {"params_dtype": pickler.dtype(self.dtype)})
        return {"args": args, "checkpoint_version": 3.0, "iteration": self.iteration}

    def target(self, files: list[OutFile], small: dict[str, bytes], entry: dict[str, bytes]) -> Target:
        """The whole target, from a format's files, whose paths are relative to the iteration's folder."""
        model = self._contents.model
        side = {SIDE_FILES + name: data for name, data in model.side_files.with_config(model.config).items()}
        return Target(
            files=[file._replace(path=f"{self.folder}/{file.path}") for file in files],
            small_files=self._below(side | small | self._run_config()),
            entry_files=self._below(entry) | {TRACKER: str(self.iteration).encode()},
            folder=self.folder,
            ranks=rank_table(self._params, self._layout, self.stages, self.vocab_rows, self.dtype, self.args),
            warnings=caveats(model),
            choices=self._details.as_text(),
            gaps=self._gaps(),
        )

    def _gaps(self) -> list[Gap]:
        model = self._contents.model
        if not self._familyless:
            return gaps.of_target(model, self._params.build, self._args_in_force(), self._same_job)
        unknown = _unknown_args(model, self._contents.saved_run)
        return lost_settings("the target's arguments", [name for name in unknown if name not in self.args])

    def _run_config(self) -> dict[str, bytes]:
        """The run_config.yaml, where the source has one to copy or one of Bridge's stock classes builds the model."""
        model = self._contents.model
        build = self._params.build
        if self._familyless:
            return carried_run_config(self._contents.saved_run.run_config, self.args)
        if model.arch.vision or model.arch.labels or build.hybrid:
            return {}
        if all(block.SUPPORT.provider for block in self._params.blocks) and builds.as_core(model, build):
            return run_config_file(self.args, self._contents.saved_run.run_config if self._contents.training else None)
        return {}

    def _args_in_force(self) -> Mapping[str, Any]:
        """The args that the target's loader heeds. Those of a run_config.yaml are not copied to where Bridge looks."""
        if self._contents.saved_run.saver is Saver.BRIDGE:
            return kept_args(self._params, self._contents.saved_run.args) | {mup.ON: self.args.get(mup.ON)}
        return self.args

    def _below(self, files: Mapping[str, T]) -> dict[str, T]:
        return {f"{self.folder}/{path}": data for path, data in files.items()}


def language_args(model: Description, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that build the language model, with the factors of the run that `saved` are of."""
    arch = model.arch
    if not arch.layers:
        return {}
    args = megatron_args(arch)
    if gaps.trained_without_multipliers(model, saved):  # it goes on as the model that it has become
        del args["softmax_scale"]
    elif model.family.in_core:  # a loader's own modules take their scales from the config
        args |= mup.args(arch, model.origin.factors, args, saved)
    return args


def kept_args(params: Params, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for which a run's own value stands."""
    names = kept_arguments(params.blocks)
    return {name: saved[name] for name in names if type(saved.get(name)) in (bool, int, float)}


def caveats(model: Description) -> list[str]:
    """What the args leave out with no change to a result."""
    if model.family_name is None:
        return []
    notes = ignored_keys("Megatron", model)
    if model.arch.vision and model.arch.layers:
        notes.append("The args describe the language model alone. The tower and any M-RoPE sections are in the config.")
    return notes


def vocab_multiple(args: Mapping[str, Any]) -> int:
    saved = args.get("make_vocab_size_divisible_by")
    return saved if type(saved) is int and 0 < saved < 2**20 else USUAL_VOCAB_MULTIPLE


def vocab_rows(vocab: int, multiple: int, tp: int) -> int:
    """The vocabulary, padded to a multiple on each rank."""
    return vocab + -vocab % (multiple * tp)


def cuts_vocabulary_as_saved(args: Mapping[str, Any], writing: WriteOptions) -> bool:
    """Whether a run that goes on keeps its number of rows, which need not be the usual one."""
    return args.get("tensor_model_parallel_size") == writing.layout.tp and not writing.vocab_multiple


def _resumed_rows(contents: Contents, writing: WriteOptions) -> int | None:
    """The rows of the run's own vocabulary, if all are kept. One more would enter its softmax."""
    vocab = contents.model.arch.vocab
    args = contents.saved_run.args
    if padding := contents.tensors.get("embed" + PADDING_ROWS):
        return vocab + padding.shape[0]
    if args.get("padded_vocab_size") == vocab and cuts_vocabulary_as_saved(args, writing):
        return vocab
    return None


def storage_args(dtype: str, ckpt_format: str, te: bool, grouped: bool) -> dict[str, Any]:
    return {
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "ckpt_format": ckpt_format,
        "transformer_impl": "transformer_engine" if te else "local",
        "moe_grouped_gemm": grouped,
    }


def _keeps_mrope(arch: Arch, run: SavedRun) -> bool:
    """Whether the run placed image tokens itself, and can go on doing so."""
    placed = run.has_architecture and run.args.get("position_embedding_type") == "mrope"
    return placed and arch.rope_scaling.get("rope_type") != "yarn"


def _carried(run: SavedRun) -> dict[str, Any]:
    """The source's plain settings, such as the samples consumed. A pickled class would stop a strict torch.load."""
    if not run.has_architecture:
        return {}
    carried = {}
    for name, value in run.args.items():
        if type(name) is not str or name in mup.CONFIG_KEYS.values() or _OF_THE_OLD_JOB.search(name):
            continue
        if _is_plain(value):
            carried[name] = value
    return carried


def _unknown_args(model: Description, run: SavedRun) -> dict[str, Any]:
    """The settings that may change a model with no family, and that its run_config.yaml does not take along."""
    if run.saver is Saver.BRIDGE:
        return {}
    names = [name for name in model.origin.unmapped if name in run.args and not run.run_config_args.get(name)]
    return {name: run.args[name] for name in names}


def _is_plain_dict(value: Any) -> bool:
    return type(value) is dict and all(_is_plain(item) for item in value.items())


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple):
        return depth < 2 and len(value) < 100_000 and all(_is_plain(item, depth + 1) for item in value)
    if type(value) is int:
        return abs(value) < 2**128
    return value is None or type(value) in (bool, float, str)
