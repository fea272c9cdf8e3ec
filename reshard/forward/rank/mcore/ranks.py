"""Megatron's mp_rank files, read as data.

At the saved layout each rank reads the one file that Megatron would open for it. At any other, a weight is put
together from the files that hold it, every copy is compared, and it is cut again.
"""

import re
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state as mpu

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError, some
from reshard.forward import configs
from reshard.forward.modules import FINAL_NORM, HEAD, PATTERN, TABLE
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import placement
from reshard.forward.rank.mcore.source import Complain, Source, Weight, spellings
from reshard.forward.rank.tensors import Tensor, list_files, precision_of, read_box, read_whole
from reshard.forward.records import Finding, Survey
from reshard.forward.request import Side
from reshard.layout import Layout, expand


class Seat(NamedTuple):
    """A saved rank's place in its pipeline stage."""

    tp: int
    ep: int
    etp: int


class Part(NamedTuple):
    label: str
    blob: Blob
    expert: int | None = None  # its index, where one array holds all of a rank's experts
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.blob.shape[self.expert is not None :]
        return shape[::-1] if self.transposed else shape


class RankSource(Source):
    def __init__(self, side: Side, layout: Layout) -> None:
        self._side = side
        self._saved = side.layout
        self._layout = layout
        self._files = list_files(side.store)
        self._opened: dict[str, dict[str, Blob | None]] = {}
        self._parts: dict[str, list[list[Part]]] = {}
        saved = self._saved
        args = side.megatron_args
        moved = args.get(PATTERN) and hybrid.counts(args, saved) != hybrid.run_counts(args, saved)
        self._same = layout == saved and not moved
        self._seats = [Seat(r % saved.tp, r // saved.etp % saved.ep, r % saved.etp) for r in range(saved.stage_ranks)]
        if self._same:
            own = mpu.get_tensor_model_parallel_rank(), mpu.get_expert_model_parallel_rank()
            self._seats = [Seat(*own, mpu.get_expert_tensor_parallel_rank())]
        self._places = {} if configs.is_tower(side.config) else placement(side)
        self._prefix = configs.language_prefix(side.config)
        self._first = self._open(self._path(Seat(0, 0, 0), 0))
        self.precision = precision_of((blob.dtype, blob.shape) for blob in self._first.values() if blob)

    def suits_engine(self) -> bool:
        return any(name.endswith("layer_norm_weight") and "/vision_" not in name for name in self._first)

    def survey(self, chunks: list[Any], wanted: list[Weight], survey: Survey) -> None:
        claimed = set()
        renamed = False
        for weight in wanted:
            copies: dict[int, list[Part]] = {}
            for shard, path, names in self._candidates(weight):
                part = self._find(path, names, weight)
                if part is None:
                    fault = f"{path} lacks {names[0]!r}." if path in self._files else f"{path} is missing."
                    survey.problems.append(Finding(weight.layer, "load", weight.expert, fault))
                    continue
                copies.setdefault(shard, []).append(part)
                claimed.add(part.label)
                renamed |= not (part.label.endswith(f"/{self._prefix}{weight.name}") or weight.name.startswith("mtp."))
                if part.shape not in (shapes := self._stored_shapes(weight)):
                    fault = f"{part.label!r} has the shape {list(part.shape)}, not {list(shapes[0])}."
                    survey.problems.append(Finding(weight.layer, "load", weight.expert, fault))
            self._parts[str(weight)] = [parts for _, parts in sorted(copies.items())]
        stored = {f"{path}:{name}" for path, names in self._opened.items() for name in names if names[name]}
        stored = {label for label in stored if not label.endswith("_extra_state")}
        if configs.has_idle_tower(self._side.config):
            stored = {label for label in stored if f"/{self._prefix}" in label}
        mtp = {label for label in stored if f"/{self._prefix}mtp." in label and not survey.outline.mtp_layers}
        if self._side.megatron_args.get("mtp_num_layers"):
            mtp |= {label for label in stored - claimed if label.endswith(TABLE)}
            survey.unexercised += ["the MTP layers"] * (not survey.outline.mtp_layers)
        survey.unclaimed = stored - mtp - claimed
        survey.claimed = claimed
        if not self._same:
            survey.unexercised.append("the rank files' _extra_state, since they were read at another layout")
        elif renamed:
            survey.spec += ", with names from the other spec"
            survey.unexercised.append("the rank files' _extra_state, which belongs to the other layer spec")
        else:
            self._check_extra_state(chunks[: self._saved.vpp], survey)

    def fill(self, weight: Weight, out: Tensor, complain: Complain) -> None:
        shards = self._parts[str(weight)]
        first = shards[0][0]
        axis = weight.sharding.axis
        if self._same and first.shape == out.shape and first.expert is None:
            read_box(self._side.store, first.blob, [0] * out.ndim, out)
            return
        if axis is None or self._is_whole(weight, first):
            whole = self._agreed([part for copies in shards for part in copies], complain)
        elif self._same:  # the local spec splits MLA's down projections, and Transformer Engine does not
            whole = self._agreed(shards[0], complain)
            if whole.shape != out.shape:
                parts = [torch.empty_like(whole, device=out.device) for _ in range(self._layout.tp)]
                torch.distributed.all_gather(parts, whole.to(out.device), mpu.get_tensor_model_parallel_group())
                whole = torch.cat(parts)
        else:
            pieces = [self._sections(weight, self._agreed(copies, complain)) for copies in shards]
            whole = torch.cat([part for section in zip(*pieces, strict=True) for part in section], axis)
        out.copy_(self._cut(weight, whole, out) if axis is not None and whole.shape != out.shape else whole)

    def _sections(self, weight: Weight, tensor: Tensor) -> Tensor:
        sizes = weight.sharding.sections(self._side.megatron_args)
        return tensor.split([len(tensor) * size // sum(sizes) for size in sizes])

    def _cut(self, weight: Weight, whole: Tensor, out: Tensor) -> Tensor:
        routed = weight.expert is not None
        ways = self._layout.etp if routed else self._layout.tp
        rank = mpu.get_expert_tensor_parallel_rank() if routed else mpu.get_tensor_model_parallel_rank()
        if weight.name in (TABLE, HEAD):
            whole = torch.nn.functional.pad(whole, (0, 0, 0, len(out) * ways - len(whole)))
        return torch.cat([part.chunk(ways, weight.sharding.axis)[rank] for part in self._sections(weight, whole)])

    def _agreed(self, copies: list[Part], complain: Complain) -> Tensor:
        first = self._read(copies[0])
        for copy in copies[1:]:
            if not torch.allclose(first, self._read(copy), 0, 0, equal_nan=True):
                complain(f"{copies[0].label!r} and {copy.label!r} are copies of one weight, but they differ.")
        return first

    def _read(self, part: Part) -> Tensor:
        if part.expert is None:
            return read_whole(self._side.store, part.blob)
        out = torch.empty(1, *part.blob.shape[1:])
        read_box(self._side.store, part.blob, [part.expert, 0, 0], out)
        return out[0].T if part.transposed else out[0]

    def _is_whole(self, weight: Weight, part: Part) -> bool:
        return bool(weight.sharding.duplicated_rows) and part.shape == self._stored_shapes(weight)[-1]

    def _stored_shapes(self, weight: Weight) -> list[tuple[int, ...]]:
        """The shapes that a file may hold for this weight."""
        shape = list(weight.empty.shape)
        axis = weight.sharding.axis
        args = self._side.megatron_args
        if axis is None:
            return [tuple(shape)]
        if weight.sharding.duplicated_rows:
            rows = weight.sharding.duplicated_rows(args)
            return [(rows // self._saved.tp, *shape[1:]), (rows, *shape[1:])]
        ours, theirs = (one.tp if weight.expert is None else one.etp for one in (self._layout, self._saved))
        shape[axis] = shape[axis] * ours // theirs
        if weight.name in (TABLE, HEAD):
            shape[0] = -(-max(args.get("padded_vocab_size") or 0, args["vocab_size"]) // theirs)
        return [tuple(shape)]

    def _candidates(self, weight: Weight) -> list[tuple[int, str, list[str]]]:
        """For each file that should hold some of the weight: which shard, the file, and the names to try."""
        args = self._side.megatron_args
        saved = self._saved
        path = weight.path
        pp, vpp = (0, 0) if weight.name.startswith("embedding.") else (saved.pp - 1, saved.vpp - 1)
        if weight.position is not None:
            pp, vpp, number = self._places[weight.position]
            path = re.sub(r"\d+", str(number), path, count=1)
        elif weight.name.startswith("mtp.") and "m" in (saved.pipeline_layout or ""):
            vpp, pp = divmod(
                next(i for i, stage in enumerate(expand(str(saved.pipeline_layout))) if "m" in stage), saved.pp
            )
        elif args.get("mtp_num_layers") and weight.name.startswith(
            FINAL_NORM.removesuffix("weight")
        ):  # it then follows the last layer
            pp, vpp, _ = self._places[args["num_layers"] - 1]
        prefix = self._chunk(vpp) + path
        if weight.expert is None:
            names = spellings(prefix + weight.leaf)
            return [(seat.tp, self._path(seat, pp), names) for seat in self._seats] + self._tied_copies(weight)
        ep, index = divmod(weight.expert, args["num_experts"] // saved.ep)
        names = [
            *spellings(f"{prefix}local_experts.{index}.{weight.leaf}"),
            *spellings(f"{prefix}{weight.leaf}{index}"),
        ]
        return [(seat.etp, self._path(seat, pp), names) for seat in self._seats if seat.ep == ep]

    def _tied_copies(self, weight: Weight) -> list[tuple[int, str, list[str]]]:
        """With tied embeddings, a saved pipeline has a second copy, which a run without a pipeline must still see."""
        if weight.name != TABLE or self._layout.pp > 1 or self._saved.pp == 1:
            return []
        if self._side.megatron_args["untie_embeddings_and_output_weights"]:
            return []
        names = [self._chunk(self._saved.vpp - 1) + name for name in (HEAD, TABLE)]
        return [(seat.tp, self._path(seat, self._saved.pp - 1), names) for seat in self._seats]

    def _find(self, path: str, names: list[str], weight: Weight) -> Part | None:
        stored = self._open(path)
        if weight.name == HEAD and not self._side.megatron_args["untie_embeddings_and_output_weights"]:
            names = [*names, names[0].replace(HEAD, TABLE)]
        for name in names:
            if blob := stored.get(name):
                return Part(f"{path}:{name}", blob)
        if weight.expert is None or not (found := re.fullmatch(r"(.+\.)linear_fc(\d)\.weight(\d+)", names[-1])):
            return None
        args = self._side.megatron_args
        count = args["num_experts"] // self._saved.ep
        hidden = args["hidden_size"]
        if blob := stored.get(name := f"{found[1]}linear_fc{found[2]}.weight"):
            return Part(f"{path}:{name}", blob, int(found[3])) if blob.shape[0] == count else None
        if blob := stored.get(name := f"{found[1]}weight{found[2]}"):  # declared as a matrix, but laid out by expert
            width = torch.Size(blob.shape).numel() // (count * hidden)
            shape = (count, hidden, width) if found[2] == "1" else (count, width, hidden)
            return Part(f"{path}:{name}", blob._replace(shape=shape), int(found[3]), transposed=True)
        return None

    def _check_extra_state(self, chunks: list[Any], survey: Survey) -> None:
        path = self._path(self._seats[0], mpu.get_pipeline_model_parallel_rank())
        for index, chunk in enumerate(chunks):
            names = [self._chunk(index) + name for name in chunk.state_dict()]
            lacking = [name for name in names if name.endswith("_extra_state") and name not in self._open(path)]
            if lacking and path in self._files:
                survey.problems.append(Finding(None, "load", None, f"{path} lacks {some(lacking)}."))

    def _chunk(self, vpp: int) -> str:
        return (f"model{vpp}/" if self._saved.vpp > 1 else "model/") + self._prefix

    def _path(self, seat: Seat, pp: int) -> str:
        name = f"mp_rank_{seat.tp:02d}" + f"_{pp:03d}" * (self._saved.pp > 1) + f"_{seat.ep:03d}" * (self._saved.ep > 1)
        return f"{name}/model_optim_rng.pt"

    def _open(self, path: str) -> dict[str, Blob | None]:
        """A file's entries by 'chunk/name'. What is not a tensor is None."""
        if path not in self._opened:
            entries = self._opened[path] = {}
            if path in self._files:
                archive = torchzip.read_archive(self._side.store, path, self._files[path])
                for chunk, state in unpickle.fields(archive.value).items():
                    for name, value in unpickle.fields(state).items() if re.fullmatch(r"model\d*", str(chunk)) else ():
                        entries[f"{chunk}/{name}"] = archive.blob(value) if isinstance(value, unpickle.Tensor) else None
            if any(name.endswith("/language_model") for name in entries):
                raise InputError(
                    f"{self._side.store.name(path)} holds a model from before megatron-core, which megatron-core "
                    "cannot run. Convert it, and check the result against the Hugging Face original."
                )
        return self._opened[path]
