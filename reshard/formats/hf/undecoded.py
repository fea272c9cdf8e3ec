"""Open a Hugging Face checkpoint whose quantisation reshard cannot decode. It can be copied, and nothing else."""

from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint, Limit, ReadOptions
from reshard.checkpoint.describe import with_either_tokenizer
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.sharded import Arrays
from reshard.encodings.base import UndecodableError
from reshard.formats.hf import keyed
from reshard.formats.hf.files import FORMAT
from reshard.storage import Reader


def read(
    store: Reader, side_files: SideFiles, stored: Callable[[], Arrays], reading: ReadOptions, error: UndecodableError
) -> Checkpoint:
    """Its arrays by their keys. `error` names the form, and is raised for any request but a copy."""
    config = side_files.config()
    like = reading.like
    # With no config of its own, nothing shows that the weights are in the form that --like declares.
    if not config or not reading.keep_mtp or (like and like.config() != config):
        raise error
    checkpoint = keyed.read(store, stored(), config, side_files, Limit([FORMAT], str(error)), decodes=False)
    model = checkpoint.model._replace(
        dtypes=Limit(["keep"], str(error)),
        side_files=side_files.vouched_by(side_files),
        warnings=(f"{error.form}, which reshard cannot decode. Its arrays go by their keys, as they are stored.",),
    )
    checkpoint.model = with_either_tokenizer(model, side_files, like) if like else model
    return checkpoint
