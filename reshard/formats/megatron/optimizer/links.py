"""The chain of optimizers that a job builds, and which parameter groups each of them loads."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import Algorithm, Training, algorithm_of, is_state, roles_by_weight
from reshard.checkpoint.target import Contents
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.algorithms import algorithms_of
from reshard.formats.megatron.optimizer.state_dict import is_for_matrices
from reshard.layout import Layout
from reshard.model import Arch

Group = dict[str, Any]


class ChainLink(NamedTuple):
    """One optimizer of the chain."""

    groups: list[Group]
    distributed: bool
    matrices: bool = False  # whether it takes the matrices, as Muon does, and leaves the rest to a second one


class _Trained(NamedTuple):
    """A kind of weight that a job trains."""

    algorithm: Algorithm | None
    expert: bool
    vector: bool


def experts_apart(arch: Arch, layout: Layout) -> bool:
    """Whether a job at this layout gives the experts an optimizer of their own."""
    return bool(arch.moe_layers) and (layout.ep > 1 or layout.etp != layout.tp)


def trains_experts_apart(arch: Arch, layout: Layout, names: Iterable[str]) -> bool:
    """Whether it does so for a run with this state, which may have frozen them."""
    return experts_apart(arch, layout) and any(_is_expert(name) and is_state(name) for name in names)


def _is_expert(name: str) -> bool:
    """Whether a logical name, or one of its state, is a routed expert's."""
    return ".experts." in name


def marked(groups: Iterable[Group], experts: bool) -> list[Group]:
    return [group | {"is_expert_parallel": experts} for group in groups]


def links(contents: Contents, training: Training, layout: Layout) -> list[ChainLink]:
    """The job's optimizers, in its order. It has none for a kind of weight that it does not train."""
    algorithms = algorithms_of(training.settings)
    apart = experts_apart(contents.model.arch, layout)
    trained = _kinds_trained(contents)
    by_optimizer: dict[bool, list[Group]] = {}
    for group in training.groups:
        by_optimizer.setdefault(is_for_matrices(group, training.settings), []).append(group)
    by_optimizer = by_optimizer or {False: []}  # the state that a plan assumes has no groups
    chain: list[ChainLink] = []
    for matrices, groups in by_optimizer.items():
        algorithm = algorithms.matrices if matrices else algorithms.rest
        own = {kind for kind in trained if kind.algorithm == algorithm}
        if not own:
            raise InputError("No weight is left for one of the run's optimizers. Give --optimizer drop.")
        if algorithms.distributed and not matrices:
            chain += _distributed(groups, own, apart, is_second=algorithms.matrices is not None)
            continue
        dense, experts = _exact_groups(groups, own, apart)
        if algorithms.distributed:  # the layer-wise optimizer holds both
            chain.append(ChainLink(dense + experts, distributed=False, matrices=True))
        else:
            chain += [ChainLink(part, False, matrices) for part in (dense, experts) if part]
    return chain


def _kinds_trained(contents: Contents) -> set[_Trained]:
    kinds = set()
    for weight, roles in roles_by_weight(contents.tensors).items():
        kinds.add((roles, _is_expert(weight), len(contents.tensors[weight].shape) == 1))
    return {_Trained(algorithm_of(roles), expert, vector) for roles, expert, vector in kinds}


def _distributed(groups: list[Group], trained: set[_Trained], apart: bool, is_second: bool) -> Iterator[ChainLink]:
    """The distributed optimizer looks up the groups that it has, and passes over the rest. So each is given all."""
    has_dense = not apart or any(not kind.expert for kind in trained)
    if not has_dense and not is_second:
        raise InputError(
            "The run trained only experts. Megatron can neither load nor save such a run where they have an optimizer "
            "of their own. Convert for EP 1 with ETP equal to TP, or give --optimizer drop."
        )
    if has_dense:
        yield ChainLink(marked(groups, experts=False), distributed=True)
    if apart and any(kind.expert for kind in trained):
        yield ChainLink(marked(groups, experts=True), distributed=True)


def _exact_groups(groups: list[Group], trained: set[_Trained], apart: bool) -> tuple[list[Group], list[Group]]:
    """The groups of the dense weights and of the experts. Any other optimizer loads exactly as many as it has."""
    dense = list(groups)
    experts = []
    for kind in sorted(trained):
        if not apart or not kind.expert:
            continue
        fitting = [group for group in groups if _could_hold(group, kind)]
        if len(fitting) != 1:
            raise InputError(
                f"The run has {len(fitting)} parameter groups that could be its experts', and a job at this layout "
                "must be told which. Convert for EP 1 with ETP equal to TP, or give --optimizer drop."
            )
        experts += fitting
        if kind._replace(expert=False) not in trained:  # no dense weight is left in that group
            dense.remove(fitting[0])
    return marked(dense, experts=False), marked(experts, experts=True)


def _could_hold(group: Group, experts: _Trained) -> bool:
    """Megatron spares vectors the weight decay, and gives the indexer of sparse attention groups of its own."""
    is_for_vectors = group.get("wd_mult") == 0
    return is_for_vectors == experts.vector and not group.get("is_dsa_indexer")
