"""Open a legacy checkpoint, one torch.save file for each rank."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED, STATE_DROPPED, Inventory
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.megatron import builds, minus_one, rng, run_state
from reshard.formats.megatron.args.layout import read_layout
from reshard.formats.megatron.args.saved_run import read_saved_run
from reshard.formats.megatron.evidence import Evidence, head_of
from reshard.formats.megatron.identify import identify
from reshard.formats.megatron.keys import count_mtp_layers, is_hybrid, layer_key
from reshard.formats.megatron.legacy import rank_files
from reshard.formats.megatron.legacy.mapper import RankMapper
from reshard.formats.megatron.legacy.rank_files import RankFile, SavedRank
from reshard.formats.megatron.opened import opened
from reshard.formats.megatron.optimizer import in_ranks
from reshard.formats.megatron.optimizer.roles import RANK_BUFFERS
from reshard.formats.megatron.params import (
    EMBEDDING,
    EXPERTS,
    NEW_MTP_MODULE,
    OLD_MTP_MODULE,
    Params,
)
from reshard.formats.megatron.towers import internvit, tower
from reshard.layout import Layout
from reshard.model import matrix
from reshard.storage import FileInfo, Reader
from reshard.vision import Vit

FORMAT = "megatron-legacy"


def read(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    opened_files = rank_files.read_files(store, files)
    first = opened_files[0]
    common = first.common
    run = read_saved_run(store, files, common)
    saved_layout = read_layout(run.args)
    ranks = rank_files.place_files(opened_files, saved_layout, store.url)
    tp = max(saved_layout.tp if saved_layout else 1, 1 + max(rank.tp for rank in ranks))
    embedding = first.chunks[0].get(EMBEDDING)
    rows = matrix(embedding.shape)[0] * tp if embedding else 0
    # Without saved args, a missing last rank would look like a short vocabulary, so that check waits for the layout.
    known_rows = rows if saved_layout or first.tower else 0
    evidence = _evidence(ranks, tp, known_rows)
    identity = identify(store, files, run, common.get("iteration"), reading, evidence)
    model = identity.model if reading.keep_mtp else with_mtp(identity.model, 0)
    hybrid = is_hybrid(evidence.keys, identity.run.args)
    params = builds.of_keys(model, identity.run, functools.partial(_count_unknown, evidence), hybrid, ranks=True)

    layout = _layout(ranks, params, saved_layout, tp)
    rank_files.check_complete(ranks, layout, store)
    numbers = rank_files.layer_numbers(ranks, layout)
    counts = [len(in_chunk) for in_chunk in numbers]
    if sum(counts) != len(params.decoder):
        raise InputError(
            f"The {layout.pp} pipeline stages in {store.url} hold {sum(counts)} layers, but the model has "
            f"{len(params.decoder)}. Copy every mp_rank folder, and check that the config belongs to them."
        )

    inventory = Inventory(store.url)
    mapper = RankMapper(params, inventory, layout, _checkpoint_version(first), numbers)
    saved_tower = tower.Tower(params, heads=internvit.stored_heads(model.arch, evidence.tower, layout.tp))
    for rank in ranks:
        mapper.add_tower(rank, saved_tower)
        mapper.add_language(rank, reading.keep_mtp)
    _drop_training_state(inventory, first, files)

    details = _details(params, evidence.keys, identity.run.args)
    checkpoint = opened(FORMAT, store, files, identity._replace(model=model), params, inventory, reading, details, rows)
    checkpoint.model = builds.remembering(checkpoint, params.build)
    checkpoint.tensors = minus_one.as_recorded(checkpoint, common)
    checkpoint.layout = rank_files.with_placement(layout, saved_layout, counts, evidence.mtp_layers, mapper.mtp_chunk)
    checkpoint.optimizer = in_ranks.find(checkpoint, ranks)
    checkpoint.run_state = run_state.found(checkpoint, inventory, common)
    if common.get(rng.KEY):
        run_state.offer_rng(checkpoint, functools.partial(rng.from_rank_files, store, files, ranks))
    return checkpoint


def _evidence(ranks: list[SavedRank], tp: int, vocab_rows: int) -> Evidence:
    """What the files show of the model."""
    shapes = {key: blob.shape for key, blob in rank_files.weights_in(rank.file for rank in ranks)}
    embeddings = {rank.tp: rank.file.chunks[0][EMBEDDING] for rank in ranks if EMBEDDING in rank.file.chunks[0]}
    return Evidence(
        FORMAT,
        arrays=lambda: _arrays(ranks),
        mtp_layers=count_mtp_layers(shapes),
        vocab_rows=vocab_rows,
        tower={key: blob.shape for key, blob in ranks[0].file.tower.items()},
        tp=tp,
        embedding=[(number * matrix(blob.shape)[0], blob) for number, blob in embeddings.items()],
        keys=set(shapes),
        head=head_of(shapes),
    )


def _count_unknown(evidence: Evidence, params: Params) -> int:
    """How many of the saved keys a model of this build would not have."""
    names = {name for _, site in params.sites() for name in site.module.named}
    in_layers = [key.rest for key in map(layer_key, evidence.keys) if key and EXPERTS not in key.rest]
    unknown = [name for name in in_layers if name not in names]
    built_tower = tower.Tower(params)
    unknown += [key for key in evidence.tower if not built_tower.find(key)]
    return len(unknown)


def _checkpoint_version(file: RankFile) -> float:
    """Only before megatron-core does it decide anything."""
    if not file.precore:
        return 3
    version = file.common.get("checkpoint_version")
    return version if isinstance(version, int | float) else 0


def _drop_training_state(inventory: Inventory, first: RankFile, paths: Iterable[str]) -> None:
    for key in [*first.other_keys, *(first.common.keys() & {rng.KEY, "rerun_state_machine"})]:
        inventory.drop(key, STATE_DROPPED)
    if "optimizer" in first.common:
        inventory.drop("optimizer", OPTIMIZER_DROPPED)
    for path in paths:
        if path.endswith(RANK_BUFFERS):
            inventory.drop(path, OPTIMIZER_DROPPED)


def _details(params: Params, keys: Collection[str], args: Mapping[str, Any]) -> FormatDetails:
    """Which of the writer's options would give these keys."""
    details = FormatDetails()
    if keys:
        details = details._replace(layer_spec=_layer_spec(params, keys, args))
    if params.arch.moe_layers:
        sequential = any(".local_experts." in key for key in keys)
        details = details._replace(experts="sequential" if sequential else "grouped")
    if params.arch.mtp_layers and not params.build.hybrid:
        new_name = any(NEW_MTP_MODULE in key for key in keys)
        details = details._replace(mtp_module=NEW_MTP_MODULE if new_name else OLD_MTP_MODULE)
    return details


def _layer_spec(params: Params, keys: Collection[str], args: Mapping[str, Any]) -> str:
    if any(param.local.name != param.name for _, site in params.sites() for param in site.module.params):
        te = any(key.endswith("layer_norm_weight") for key in keys)
    else:  # no norm is fused, so both specs have these names
        te = args.get("transformer_impl") != "local"
    return "te" if te else "local"


def _arrays(ranks: list[SavedRank]) -> list[list[Blob]]:
    """Every array of every rank, each as one chunk."""
    arrays = []
    for rank in ranks:
        for state in (*rank.file.chunks, rank.file.tower):
            arrays += [[blob] for blob in state.values()]
    return arrays


def _layout(ranks: list[SavedRank], params: Params, saved_layout: Layout | None, tp: int) -> Layout:
    """The sizes that the shapes show. They outrank the args, which a converter may have left stale."""
    arch = params.arch
    etp = 0
    ep = 1 + max(rank.ep for rank in ranks)
    widths = _row_parallel_widths(params)
    for key, blob in rank_files.weights_in(rank.file for rank in ranks):
        if not blob.shape or not all(blob.shape):  # the mapper refuses it by name
            continue
        parsed = layer_key(key)
        if parsed and parsed.rest in widths:
            tp = max(tp, widths[parsed.rest] // blob.shape[-1])
        elif arch.experts and re.search(r"mlp\.experts\..*linear_fc2\.weight", key):
            etp = arch.expert_ffn // blob.shape[-1]
            break
    up = next((blob for key, blob in ranks[0].file.tower.items() if key.endswith("mlp.linear_fc1.weight")), None)
    if isinstance(arch.vision, Vit) and up and all(up.shape):
        tp = max(tp, arch.vision.ffn // matrix(up.shape)[0])
    pp = max(saved_layout.pp if saved_layout else 1, 1 + max(rank.pp for rank in ranks))
    if arch.experts:
        ep = max(ep, saved_layout.ep if saved_layout else 1)
        etp = etp or (saved_layout.etp if saved_layout else 0)
    return Layout(tp, pp, len(ranks[0].file.chunks), ep, etp)


def _row_parallel_widths(params: Params) -> dict[str, int]:
    """The whole width of each row-parallel weight outside the MLP. The narrowest layer's never overstates TP."""
    widths: dict[str, int] = {}
    for site in params.decoder:
        for param in site.module.params:
            if param.parallel == "row" and "mlp." not in param.name:
                width = param.shape[-1]
                widths[param.name] = min(width, widths.get(param.name, width))
    return widths
