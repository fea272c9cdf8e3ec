"""Choose the tokenizer that travels with a model, and make generation stop where that ends a text."""

import sys
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import CONFIG, REPLACED, SideFiles
from reshard.checkpoint.tokenizer import END_ID, Tokenizer
from reshard.checkpoint.tokenizer.files import overlaid, template_files
from reshard.config import ModelConfig
from reshard.containers.documents import json_bytes
from reshard.errors import InputError
from reshard.model import Arch

_GENERATION = "generation_config.json"


class EndOfText(NamedTuple):
    """A token at which generation must stop, though the model's configs may not list it."""

    token_id: int
    whose: str  # for the note, as in "adapter's"


class TokenizerChoice(NamedTuple):
    files: SideFiles  # all of the model's side files, with the chosen tokenizer among them
    notes: tuple[str, ...] = ()
    end: EndOfText | None = None

    def applied_to(self, model: Description) -> tuple[Description, list[str]]:
        """The model with these files, and what its user should know."""
        model, notes = stopping_at(model._replace(side_files=self.files), self.end)
        return model, [*self.notes, *notes]


def choose_tokenizer(
    carried: SideFiles,
    arch: Arch | None = None,
    *,
    run: SideFiles | None = None,
    like: SideFiles | None = None,
    fill_from: SideFiles | None = None,
    adapter: SideFiles | None = None,
    adapter_url: str = "",
) -> TokenizerChoice:
    """Choose between the tokenizer that a checkpoint carries and the one rival that is given.

    A job meets them in this order, and what it chose before is then `carried`:

    - The one that a training `run` saved wins if it has more tokens, or other ones. This comes before `arch` is known.
    - That of `like` wins unless it lacks tokens. It is refused if it has other ones.
    - That of `fill_from` never wins, but the model takes its configs, which were written for it.
    - That of an `adapter` wins, and is refused if it has tokens for which the model has no rows.
    """
    if run is not None:
        return _against_run(carried, run)
    if like is not None and arch:
        return _against_like(carried, like, arch)
    if fill_from is not None and arch:
        return _against_fill_base(carried, fill_from, arch)
    if adapter and arch:
        return _against_adapter(carried, adapter, arch, adapter_url)
    return TokenizerChoice(carried)


def _against_run(carried: SideFiles, run: SideFiles) -> TokenizerChoice:
    if run and carried:
        trained = Tokenizer(run)
        original = Tokenizer(carried)
        if trained.count > original.count or trained.first_disagreement(original):
            return TokenizerChoice(overlaid(carried, run))
    return TokenizerChoice(overlaid(run, carried))


def _against_like(carried: SideFiles, like: SideFiles, arch: Arch) -> TokenizerChoice:
    files = overlaid(carried, like)
    original = Tokenizer(carried)
    given = Tokenizer(like)
    if not original or not given:
        return TokenizerChoice(files)
    if disagreement := original.first_disagreement(given):
        raise InputError(
            f"The tokenizer of --like is not this checkpoint's: {disagreement}. To keep the checkpoint's, give --like "
            f"only the {CONFIG}. If the weights were trained with that of --like, move the checkpoint's tokenizer "
            "files away."
        )
    notes = []
    end = None
    vocab = arch.vocab or sys.maxsize  # a model with no family does not say
    merged = Tokenizer(files)
    if merged.covers(original, vocab):
        stated = original.stated_end_of_text(vocab)
        if stated is not None and stated != merged.end_of_text(vocab):
            end = EndOfText(stated, "checkpoint's")
    else:
        files = overlaid(files, original.files, has_processor=bool(arch.vision))
        notes.append("The tokenizer of --like lacks some of the checkpoint's tokens, so its own was kept.")
        end = changed_end(like, files, vocab, "checkpoint's")
    if _has_other_template(original, Tokenizer(files)):
        notes.append(
            "The chat template of --like replaces the checkpoint's own. "
            f"To keep the checkpoint's, give --like only the {CONFIG}."
        )
    return TokenizerChoice(files, tuple(notes), end)


def _has_other_template(before: Tokenizer, after: Tokenizer) -> bool:
    old = before.chat_template
    new = after.chat_template
    return bool(old and new) and old != new


def _against_fill_base(carried: SideFiles, base: SideFiles, arch: Arch) -> TokenizerChoice:
    files = overlaid(base, carried, has_processor=bool(arch.vision))
    kept = Tokenizer(files)
    original = Tokenizer(base)
    difference = ""
    if disagreement := kept.first_disagreement(original):
        difference = f"is not that of --fill-from: {disagreement}"
    elif not kept.covers(original, arch.vocab):
        difference = "lacks some tokens of that of --fill-from"
    notes = []
    if difference:
        notes.append(
            f"The source's tokenizer was kept, and {difference}. The config is that model's, so check the tokens "
            "that it names, such as an image's."
        )
    return TokenizerChoice(files, tuple(notes), changed_end(base, files, arch.vocab, "source's"))


def _against_adapter(carried: SideFiles, adapter: SideFiles, arch: Arch, url: str) -> TokenizerChoice:
    base = Tokenizer(carried)
    tuned = Tokenizer(adapter)
    notes = []
    if tuned.count > arch.vocab and tuned.count > base.count:
        excess = f"The tokenizer in {url} has {tuned.count} tokens, but the base has only {arch.vocab} rows."
        if not _only_adds_padding(tuned, base, arch.vocab):
            raise InputError(
                f"{excess} Give the base as training resized it, or move the tokenizer's files out of the adapter to "
                "keep the base's."
            )
        adapter = adapter.without(tuned.files, REPLACED) | template_files(adapter)
        notes.append(f"{excess} The last is only for padding, so the base's was kept, with any template of this one.")
    files = overlaid(carried, adapter, has_processor=bool(arch.vision))
    return TokenizerChoice(files, tuple(notes), changed_end(carried, files, arch.vocab, "adapter's"))


def _only_adds_padding(tuned: Tokenizer, base: Tokenizer, vocab: int) -> bool:
    """Many scripts add a token for padding, which is masked, and leave the embedding as it is."""
    if tuned.count != vocab + 1 or tuned.special_ids(tuned.count).get("pad_token_id") != vocab:
        return False
    if tuned.end_of_text(tuned.count) != base.end_of_text(vocab):
        return False
    return tuned.first_disagreement(base) is None


def changed_end(before: SideFiles, after: SideFiles, vocab: int, whose: str) -> EndOfText | None:
    """The later tokenizer's end of text, if that is not the earlier one's."""
    end = Tokenizer(after).end_of_text(vocab)
    if end is None or end == Tokenizer(before).end_of_text(vocab):
        return None
    return EndOfText(end, whose)


def stopping_at(model: Description, end: EndOfText | None) -> tuple[Description, list[str]]:
    """The model whose generation stops at this token too, and a note if that is new.

    Generation stops at the ids in generation_config.json, or else in the config, whatever the tokenizer says.
    """
    if end is None:
        return model, []
    config = ModelConfig(model.config)
    generation = model.side_files.document(_GENERATION)
    in_config = config.language.get(END_ID, model.config.get(END_ID))
    stated = in_config if generation is None else generation.get(END_ID)
    old_ids = stated if isinstance(stated, list) else [stated]
    if end.token_id in old_ids:
        return model, []

    change = {END_ID: [end.token_id, *(number for number in old_ids if number is not None)]}
    if generation is not None:
        model = model._replace(side_files=model.side_files.with_made({_GENERATION: json_bytes(generation | change)}))
    elif END_ID in config.language:
        model = model._replace(config=config.with_language({**config.language, **change}))
    else:
        model = model._replace(config=model.config | change)
    name = CONFIG if generation is None else _GENERATION
    note = f"The {end.whose} tokenizer ends a text with token {end.token_id}, so that was added to {END_ID} in {name}."
    return model, [note]
