"""Refuse a source whose copies of one tensor differ: whichever we kept, the other would be lost."""

from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint
from reshard.checkpoint.tensors import Replica
from reshard.errors import InputError
from reshard.run.checks.masters import check_masters
from reshard.run.checks.scan import Scanner, describe_replica


def check_replicas(source: Checkpoint, replicas: list[Replica], scanner: Scanner) -> None:
    """Compare these replicas with their first copies, and the master weights with their weights."""
    unequal = scanner.survey(source, (), replicas, "Comparing copies").unequal
    if unequal:
        raise unequal_copy(unequal[0], source)
    check_masters(source, scanner)  # in a flat buffer, a master weight is a copy too


def unequal_copy(replica: Replica, source: Checkpoint) -> InputError:
    return InputError(f"{describe_replica(replica, source)}. {_remedy(replica, source)}")


def _remedy(replica: Replica, source: Checkpoint) -> str:
    if not replica.first_key:
        return "The model may have learnt to use them. To lose them all the same, give --drop-dummy-heads."
    if replica.tied and source.ref(replica.part.piece.tensor).source == ADAPTER:
        return "Remove the copy that was not trained from the adapter."
    if replica.tied:
        return (
            "If the model is not tied, give a config with tie_word_embeddings false; if the copy is an MTP layer's, "
            "use --mtp refresh to take the main one for both, or --mtp drop."
        )
    return "The ranks disagree, so use another save."
