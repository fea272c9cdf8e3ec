"""Find the optimizer state of a torch_dist checkpoint. Nothing of it is fetched until it is asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import Optimizer, State
from reshard.checkpoint.tensors import Stored
from reshard.containers import dcp, unpickle
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.optimizer import buckets, named
from reshard.formats.megatron.optimizer.order import Model
from reshard.formats.megatron.optimizer.progress import Saved, read_training
from reshard.formats.megatron.optimizer.roles import DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED, trained_by
from reshard.formats.megatron.optimizer.shares import Gatherer
from reshard.formats.megatron.optimizer.state_dict import chain
from reshard.formats.megatron.params import Params
from reshard.model import Arch


def find(checkpoint: Checkpoint, state: dcp.Index, common: Saved | None, saved_arch: Arch) -> Optimizer | None:
    """`state` is the optimizer's part of the index. `saved_arch` has the MTP layers, even if they are being dropped."""
    if not state.tensors and not state.objects:
        return None
    entries = chain(common.value.get("optimizer")) if common else []
    stated = unpickle.fields(entries[0]).get("param_state_sharding_type") if entries else None
    flat = any(".distributed." in key for key in [*state.tensors, *state.objects])
    kind = stated if isinstance(stated, str) else "unknown" if flat else NOT_DISTRIBUTED
    once = {t.chunks[0].blob: t for t in state.tensors.values() if t.chunks}  # a key can be an alias
    size = sum(math.prod(tensor.shape) * SIZE[tensor.dtype] for tensor in once.values())
    size = size or sum(blob.length for blob in state.objects.values())
    return Optimizer(kind, size, len(entries) > 1, _Reader(checkpoint, kind, state, common, saved_arch).read)


@dataclass(frozen=True)
class _Reader:
    checkpoint: Checkpoint
    kind: str
    index: dcp.Index
    common: Saved | None
    saved_arch: Arch

    def read(self, weights: Mapping[str, Stored]) -> State:
        store = self.checkpoint.store
        files = self.checkpoint.files
        common = self.common
        trained = trained_by(self._params(self.saved_arch), self.checkpoint.saved_run.args)
        weights = {name: tensor for name, tensor in weights.items() if trained(name)}
        if self.kind not in (DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED) or common is None:
            raise InputError(
                f"Its kind is {self.kind}, which reshard does not read. Resume in megatron-core 0.15, the last to load "
                "the older kinds, and save with --dist-ckpt-optim-fully-reshardable."
            )
        if self.kind == DP_RESHARDABLE:
            return self._buckets(weights, common, trained)
        if self._holds_remainders():
            raise InputError("Its precision-aware optimizer saved the low bits of each weight, and no master weights.")
        entries = [Saved(common.archive, entry) for entry in chain(common.value.get("optimizer"))]
        training = read_training(store, files, common, entries)
        return named.read(self.index.tensors, self._params(self.checkpoint.model.arch), weights, store.url, training)

    def _buckets(self, weights: Mapping[str, Stored], common: Saved, trained: Callable[[str], bool]) -> State:
        store = self.checkpoint.store
        args = self.checkpoint.saved_run.args
        layout = self.checkpoint.layout
        if layout is None:
            raise InputError("Its buckets follow the layout of the job that saved them, which is not recorded.")
        entries = buckets.read_entries(store, self.index)
        training = read_training(store, self.checkpoint.files, common, entries.values())
        params = self._params(self.saved_arch)
        model = Model(params, layout, args["padded_vocab_size"], weights, buckets.likeliest_spec(args), trained)
        unknown = {one.key for one in self.checkpoint.model.arch.keyed}  # if one is trained, the buckets do not fit
        gatherer = Gatherer({name: tensor for name, tensor in weights.items() if name not in unknown})
        buckets.gather(self.index.tensors, entries, model, gatherer)
        return gatherer.state(training)

    def _params(self, arch: Arch) -> Params:
        return Params(arch, builds.saved(self.checkpoint))

    def _holds_remainders(self) -> bool:
        """They are widened to fp32 on saving, so only the settings can tell."""
        run = self.checkpoint.saved_run
        args = {**run.args, **run.section("optimizer")}
        aware = args.get("use_precision_aware_optimizer") is True and args.get("bf16") is True
        return aware and args.get("store_param_remainders") is not False
