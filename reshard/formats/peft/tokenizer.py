"""An adapter's tokenizer and chat template, in place of its base's."""

import re

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import REPLACED, SideFiles
from reshard.checkpoint.tokenizer_files import (
    end_of_text,
    first_disagreement,
    overlaid,
    templates_of,
    tokenizer_of,
    with_end,
)
from reshard.checkpoint.tokens import special_ids, token_count
from reshard.errors import InputError

_CONFIGS = [f"{kind}_config.json" for kind in ("generation", "processor", "preprocessor", "video_preprocessor")]
_OF_AN_EMBEDDER = re.compile(r"modules\.json|(sentence_bert_config|config_sentence_transformers)\.json|\d+_\w+/.*")


def taken(files: SideFiles) -> SideFiles:
    """Those of an adapter's files that belong to the merged model. Its README and its run's state do not."""
    configs = files.only(name for name in files if name in _CONFIGS or _OF_AN_EMBEDDER.fullmatch(name))
    return tokenizer_of(files) | configs | SideFiles(unsorted=files.unsorted)


def with_tokenizer(model: Description, own: SideFiles, where: str) -> tuple[Description, list[str]]:
    """The merged model's description, and what its user should know."""
    base = model.side_files
    vocab = model.arch.vocab
    notes = []
    if not own:
        return model, []
    if (tokens := token_count(own)) > vocab and tokens > token_count(base):
        excess = f"The tokenizer in {where} has {tokens} tokens, but the base has only {vocab} rows."
        # Many scripts add a token for padding, which is masked, and leave the embedding as it is.
        padding = tokens == vocab + 1 and special_ids(own, tokens).get("pad_token_id") == vocab
        if not padding or end_of_text(own, tokens) != end_of_text(base, vocab) or first_disagreement(own, base):
            raise InputError(
                f"{excess} Give the base as training resized it, or move the tokenizer's files out of the adapter to "
                "keep the base's."
            )
        own = own.without(tokenizer_of(own), REPLACED) | templates_of(own)
        notes.append(f"{excess} The last is only for padding, so the base's was kept, with any template of this one.")
    files = overlaid(base, own, processor=bool(model.arch.vision))
    model, new_end = with_end(model._replace(side_files=files), base, "adapter's")
    return model, notes + new_end
