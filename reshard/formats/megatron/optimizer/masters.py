"""Say what the tensors are that a precision-aware optimizer saved as its master weights."""

import heapq
import math
from collections.abc import Mapping

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, Inferred, Optimizer, State
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers.elements import read_elements
from reshard.dtypes import Values
from reshard.encodings.remainder import NARROW, WEIGHT, could_be_widened, remainder
from reshard.errors import InputError
from reshard.formats.megatron.args import interleaved
from reshard.formats.megatron.optimizer.precision import StatePrecision, precision_of
from reshard.storage import Reader

_SAMPLE = 1024  # values of one row
_MOST_SAMPLED = 16  # master weights


def with_true_masters(checkpoint: Checkpoint, saved: Optimizer) -> Optimizer:
    """The same state, of which each master gives the weight's value in fp32."""

    def read(weights: Mapping[str, Stored]) -> State:
        return _understood(checkpoint, saved.read(weights), weights)

    return saved._replace(read=read)


def _understood(checkpoint: Checkpoint, state: State, weights: Mapping[str, Stored]) -> State:
    precision = precision_of(checkpoint.saved_run)
    if lost := precision.lost_scales:
        raise InputError(
            f"With fp8_recipe={precision.recipe!r} and {lost[0]}={precision.narrow[lost[0]]!r}, Megatron saves the "
            "moments without their scales."
        )
    masters = {name: state.tensors[name + MASTER] for name in weights if name + MASTER in state.tensors}
    if odd := [name for name, master in masters.items() if master.dtype == NARROW and weights[name].dtype != WEIGHT]:
        raise InputError(f"It holds remainders for {odd[0]}, which is {weights[odd[0]].dtype} and not {WEIGHT}.")
    halved = {name: master for name, master in masters.items() if weights[name].dtype == WEIGHT}
    has_remainders = _are_remainders(checkpoint, halved, precision)
    if has_remainders:
        state = _with_remainders(checkpoint, state, halved)
    if has_remainders or precision.masters_in_fused_adam:
        own = {name: weights[name] for name in masters if weights[name].dtype == "fp32"}
        state = _with_own_masters(checkpoint, state, own)
    if precision.narrow_masters:
        state = state._replace(inferred=[share._replace(exact=False) for share in state.inferred])
    return state


def _are_remainders(checkpoint: Checkpoint, masters: Mapping[str, LogicalTensor], precision: StatePrecision) -> bool:
    """Some kinds of save widen them to fp32, and the settings do not show an old Transformer Engine that has none.

    So wherever the settings leave room for them, a few values decide.
    """
    if any(master.dtype == NARROW for master in masters.values()):
        return True
    if not masters or not (precision.remainders or precision.aware is None):
        return False
    stored = (master.main for master in masters.values())
    for master in heapq.nlargest(_MOST_SAMPLED, stored, key=lambda master: math.prod(master.shape)):
        values = _sample(checkpoint.store, master)
        if values.any():  # zeros are both a padding token's weights, and the remainders of a row that has not moved
            return could_be_widened(values)
    return True  # the workers refuse remainders that are not whole numbers, and nothing would catch the other mistake


def _sample(store: Reader, master: Stored) -> Values:
    """Some values of one row. It is not the first, which an embedding often keeps for its padding token."""
    blob, piece = master.parts[0]
    rows, columns = piece.box.shape
    start = piece.offset + rows // 2 * piece.row_step
    count = min(columns, _SAMPLE) if piece.column_step == 1 else 1
    return read_elements(store, blob, start, start + count).view(np.float32)


def _with_remainders(checkpoint: Checkpoint, state: State, masters: Mapping[str, LogicalTensor]) -> State:
    args = checkpoint.saved_run.args
    if kinds := interleaved.in_use(args):
        raise InputError(f"Under {kinds[0].size}, its remainders may lie in another order than their weights' rows.")
    if args.get("fp8_param_gather") or args.get("fp4_param_gather"):
        raise InputError("Its remainders belong to weights in bf16, and the run held those in FP8 or FP4.")
    tensors = dict(state.tensors)
    for name, master in masters.items():
        weight = checkpoint.tensors.get(name)  # rows that pad the vocabulary are not among them
        tensors[name + MASTER] = master._replace(encoding=remainder(weight.encoding if weight else None))
    return state._replace(tensors=tensors)


def _with_own_masters(checkpoint: Checkpoint, state: State, weights: Mapping[str, Stored]) -> State:
    """Fused Adam updates a weight in fp32 itself, and saves as its master a copy that it never touched again."""
    if not weights:
        return state
    if state.inferred and checkpoint.main_dtype == "fp32":
        raise InputError(
            "A precision-aware optimizer does not update the master weights of a model in fp32, so nothing can prove "
            "their order. Save it with --dist-ckpt-optim-fully-reshardable."
        )
    masters = {name + MASTER: LogicalTensor((weight,)) for name, weight in weights.items()}
    inferred: list[Inferred] = [share for share in state.inferred if share.pieces[0].tensor not in weights]
    return state._replace(tensors=state.tensors | masters, inferred=inferred)
