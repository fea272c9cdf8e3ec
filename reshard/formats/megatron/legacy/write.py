"""Lay out a legacy checkpoint: one torch.save file for each rank."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from reshard.checkpoint.target import Contents, Directory, Extent, FileSection, OutArray, OutFile, Target, WriteOptions
from reshard.containers import pickler, torchzip
from reshard.errors import InputError
from reshard.formats.megatron import builds, minus_one
from reshard.formats.megatron.common_state import EXTRA_STATE, EXTRA_STATE_RECORD, TargetCommonState
from reshard.formats.megatron.legacy import rank_files
from reshard.formats.megatron.parallel import check_rank_files
from reshard.formats.megatron.params import (
    EMBEDDING,
    NEW_MTP_MODULE,
    OLD_MTP_MODULE,
    OUTPUT,
    Param,
    Params,
    Site,
    vocabulary,
)
from reshard.formats.megatron.towers.tower import CUT, Tower, language_prefix
from reshard.layout import Stage
from reshard.loaders import LOADERS
from reshard.model import Shape
from reshard.pieces import Piece

# The order of a file's sections. Each is shared with a different set of files.
EMBED, DENSE, EXPERTS = range(3)


class _StageParam(NamedTuple):
    """A parameter that every rank of a pipeline stage holds a share of."""

    chunk: int
    key: str
    param: Param
    logical: str  # for a routed expert, with {} in place of its number
    section: int
    local_expert: int = 0


def write(contents: Contents, writing: WriteOptions) -> Target:
    arch = contents.model.arch
    layout = writing.layout
    if writing.layer_spec == "both":
        raise InputError("A rank file holds one spec's names. Use --layer-spec te or local, or --to megatron.")
    te = writing.layer_spec != "local"
    grouped = writing.experts == "grouped" if writing.experts else te
    if grouped and not te and arch.moe_layers:
        raise InputError("Grouped experts need Transformer Engine. Use --experts sequential, or --layer-spec te.")
    params = builds.to_write(contents.model, writing, ranks=True)
    if params.build.hybrid and arch.moe_layers and not grouped:
        raise InputError("Megatron's hybrid model always groups its experts. Leave out --experts sequential.")
    if params.build.hybrid and arch.mtp_layers and writing.mtp_module == OLD_MTP_MODULE:
        raise InputError(f"Megatron's hybrid model names its MTP layers {NEW_MTP_MODULE} only. Leave out --mtp-module.")
    common = TargetCommonState(contents, writing, params, "torch", te, grouped)
    check_rank_files(layout)
    rank_layout = _RankLayout(contents, writing, params, common, te, grouped)
    files: list[OutFile] = []
    for pp in range(layout.pp):
        files += rank_layout.files([stage for stage in common.stages if stage.pp == pp])
    target = common.target(files, {}, {})
    target.undecided = builds.undecided(contents.model, writing, ranks=True)
    return target


class _RankLayout:
    """Lays out the rank files. Those that hold the same share of a section share its extents."""

    def __init__(
        self,
        contents: Contents,
        writing: WriteOptions,
        params: Params,
        common: TargetCommonState,
        te: bool,
        grouped: bool,
    ) -> None:
        self._contents = contents
        self._layout = writing.layout
        self._common = common
        self._arch = contents.model.arch
        self._te = te
        self._grouped = grouped
        self._params = params
        usual_module = OLD_MTP_MODULE if LOADERS[params.build.loader].old_mtp_name else NEW_MTP_MODULE
        self._mtp_module = writing.mtp_module or usual_module
        self._local_experts = self._arch.experts // self._layout.ep
        self._arrays: dict[tuple[Param, str, int], OutArray] = {}
        self._tables = {name: vocabulary(name, self._arch, common.vocab_rows) for name in (EMBEDDING, OUTPUT)}

    def files(self, stages: list[Stage]) -> Iterator[OutFile]:
        """The files of one pipeline rank. They differ only in their arrays."""
        pp = stages[0].pp
        states: list[dict[str, Any]] = [{} for _ in stages]
        items: list[_StageParam] = []
        for stage in stages:
            items += self._chunk(stage, states[stage.vpp])
        items.sort(key=lambda item: item.section)
        frame = self._frame(items, states)
        directory = Directory(frame.tail, frame.crc_at)
        by_section: dict[int, list[tuple[bytes, _StageParam]]] = {}
        for head, item in zip(frame.before, items, strict=True):
            by_section.setdefault(item.section, []).append((head, item))
        shared: dict[tuple[int, int, int], list[Extent]] = {}
        for tp, ep in rank_files.coordinates(self._layout):
            sections = []
            for kind, headed in by_section.items():
                tp_share = tp % self._layout.etp if kind == EXPERTS else tp
                ep_share = ep if kind == EXPERTS else 0
                share = (kind, tp_share, ep_share)
                if share not in shared:
                    shared[share] = self._extents(headed, tp, ep)
                group = "embed" if kind == EMBED else (kind, pp, ep_share)
                sections.append(FileSection(group, shared[share]))
            sections.append(FileSection((pp, ep), [directory]))
            yield OutFile(rank_files.path_of(self._layout, tp, pp, ep), sections)

    def _frame(self, items: list[_StageParam], states: list[dict[str, Any]]) -> torchzip.Frame:
        """Add the parameters to their chunks' states, and frame the file that saves those."""
        sizes = []
        for record, item in enumerate(items):
            array = self._array(item, 0, 0)
            states[item.chunk][item.key] = pickler.tensor(str(record), array.dtype, self._shape(item))
            sizes.append(array.size)
        models = {f"model{number}": state for number, state in enumerate(states)}
        if len(states) == 1:
            models = {"model": states[0]}
        saved = self._common.state() | minus_one.record(self._contents.encodings) | models
        return torchzip.frame(saved, sizes, EXTRA_STATE_RECORD if self._te else ())

    def _extents(self, headed: list[tuple[bytes, _StageParam]], tp: int, ep: int) -> list[Extent]:
        extents: list[Extent] = []
        for head, item in headed:
            extents += head, self._array(item, tp, ep)
        return extents

    def _chunk(self, stage: Stage, state: dict[str, Any]) -> Iterator[_StageParam]:
        """The chunk's parameters. Its other keys go straight into the state."""
        tower = Tower(self._params, self._layout.tp)
        te = self._params.build.tower in CUT  # InternViT has local layers
        for prefix, param, logical in tower.on_stage(stage):
            if module := param.stateful_module(te):
                state[tower.key(f"{prefix}{module}._extra_state")] = EXTRA_STATE if te else None
                if te and module.endswith("linear_proj"):
                    state[f"{prefix}self_attention.core_attention._extra_state"] = EXTRA_STATE
            yield _StageParam(stage.vpp, tower.key(prefix + param.name), param, logical, DENSE)
        if self._arch.layers:
            language_state: dict[str, Any] = {}
            root = language_prefix(self._params)
            yield from (item._replace(key=root + item.key) for item in self._language(stage, language_state))
            state.update((root + key, value) for key, value in language_state.items())

    def _language(self, stage: Stage, state: dict[str, Any]) -> Iterator[_StageParam]:
        arch = self._arch
        fused = self._contents.model.family.fuses_experts

        def hold(prefix: str, param: Param, logical: str, section: int = DENSE) -> _StageParam:
            if module := param.stateful_module(self._te):
                state[f"{prefix}{module}._extra_state"] = EXTRA_STATE if self._te else None
            param = param if self._te else param.local
            return _StageParam(stage.vpp, prefix + param.name, param, logical, section)

        def layer(prefix: str, site: Site) -> Iterator[_StageParam]:
            if self._te:
                for module in site.module.stateful_modules():
                    state[f"{prefix}{module}._extra_state"] = EXTRA_STATE
            yield from (hold(prefix, param, site.logical) for param in site.module.params)
            experts = f"{prefix}{site.module.inner}mlp.experts."
            logical = f"{site.logical}experts.{{}}."
            for local, param in site.module.routed(self._local_experts, fused):
                if self._grouped:
                    item = hold(experts, param, logical, EXPERTS)
                    yield item._replace(key=f"{item.key}{local}", local_expert=local)
                else:
                    item = hold(f"{experts}local_experts.{local}.", param, logical, EXPERTS)
                    yield item._replace(local_expert=local)

        if stage.embedding or stage.mtp:
            yield hold("", self._tables[EMBEDDING], "", EMBED)
            yield from (hold("", param, "") for param in self._params.first)
        for local, number in enumerate(stage.layers):
            yield from layer(f"decoder.layers.{local}.", self._params.decoder[number])
        if self._params.has_final(stage):
            yield from (hold("", param, "") for param in self._params.final)
        if stage.mtp:
            for prefix, site in self._params.mtp_sites(self._mtp_module):
                yield from layer(prefix, site)
        if stage.output:
            state["output_layer._extra_state"] = None
            if not arch.tied:
                yield hold("", self._tables[OUTPUT], "")
            elif not stage.embedding:
                yield hold("", self._tables[OUTPUT], "", EMBED)

    def _ranks(self, item: _StageParam) -> int:
        """How many ranks share the parameter out."""
        if item.param.axis is None:
            return 1
        return self._layout.etp if item.section == EXPERTS else self._layout.tp

    def _shape(self, item: _StageParam) -> Shape:
        return item.param.shard_shape(self._ranks(item))

    def _array(self, item: _StageParam, tp: int, ep: int) -> OutArray:
        ranks = self._ranks(item)
        logical = item.logical.format(ep * self._local_experts + item.local_expert)
        identity = (item.param, logical, tp % ranks)
        if identity not in self._arrays:
            shape, pieces = _shard(item.param, tp % ranks, ranks)
            first = item.param.strips[0].tensor
            also = [logical + first, item.logical.format(0) + first]
            self._arrays[identity] = self._contents.array(item.key, shape, pieces, also, logical)
        return self._arrays[identity]


@functools.lru_cache(1024)  # every expert has the same
def _shard(param: Param, rank: int, ranks: int) -> tuple[Shape, list[Piece]]:
    """The shape and the geometry of one rank's share of a parameter."""
    return param.shard_shape(ranks), param.geometry(param.windows(rank, ranks))
