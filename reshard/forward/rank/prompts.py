"""Token ids to run: through the checkpoint's own tokenizer and chat template where it has them."""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.records import Prompt
from reshard.forward.request import Side

QUESTION = "Why is the sea salty, and how much salt is in 3 litres of it? Finish with a line of Python."
ANSWER = (
    "Rain is slightly acidic, so it slowly dissolves the rocks that it falls on. Rivers carry the loosened sodium and "
    "chloride to the coast, and vents on the ocean floor add more. The sun then lifts pure water away and leaves the "
    "minerals behind, year after year. A litre holds about 35 grams, so 3 litres hold 3 x 35 = 105 grams.\n\n"
    '```python\nprint(f"{sum([35.0] * 3):.1f} g")\n```\n\n'
    "En résumé : l'eau s'évapore, le sel reste. Kurz gesagt: Das Salz bleibt zurück. 海水是咸的。"
)
RANDOM_TOKENS = 160
MOST_TOKENS = 1024
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")


def make_prompt(sides: Sequence[Side], text: str | None) -> Prompt:
    """Ids that every side can take: this question or the built-in one, or random ids where no tokenizer serves."""
    if any(configs.is_tower(side.config) for side in sides):
        return Prompt([], None, "no text")
    vocabulary = min(side.sizes.vocabulary for side in sides)
    longest = min(MOST_TOKENS, *(_context_length(side) for side in sides))
    try:
        tokenizer = _load(next((side for side in sides if _has_tokenizer(side)), sides[0]))
        ids, answer, joining = _converse(tokenizer, QUESTION if text is None else text)
        if not ids or max(ids) >= vocabulary:
            raise InputError("the tokenizer's ids do not fit the model's vocabulary")
    except InputError as error:
        if text is not None:
            raise InputError(f"--prompt cannot be used: {error}. Leave it out to run seeded random ids.") from error
        generator = random.Random(0)
        ids = [generator.randrange(vocabulary) for _ in range(min(RANDOM_TOKENS, longest))]
        return Prompt(ids, None, f"seeded random ids ({error})")
    ids = ids[:longest]
    whose = "the built-in prompt" if text is None else "the given prompt"
    return Prompt(ids, answer if 0 < answer < len(ids) else None, f"{whose} {joining}")


def tokenize(side: Side, texts: list[str]) -> list[list[int]]:
    try:
        return list(_load(side)(texts, verbose=False)["input_ids"])
    except InputError as error:
        raise InputError(
            f"The data is text, but {error}. Give a model folder that has one with --like, or data with input_ids."
        ) from error


def _context_length(side: Side) -> int:
    """The most tokens that a side takes. A model with no family has arguments, and no config."""
    settings = configs.language(side.config) or side.megatron_args
    return int(settings.get("max_position_embeddings") or MOST_TOKENS)


def _has_tokenizer(side: Side) -> bool:
    return any(name in side.side_files for name in VOCABULARY_FILES)


def _load(side: Side) -> Any:
    if not _has_tokenizer(side):
        raise InputError("the checkpoint has no tokenizer")
    from transformers import AutoTokenizer

    from reshard.forward.rank.hf.model import read_config

    config = read_config(side) if side.config else None
    with tempfile.TemporaryDirectory() as folder:
        for name, data in side.side_files.items():
            if name == Path(name).name and not name.endswith(".py") and name != "config.json":
                Path(folder, name).write_bytes(data)
        try:
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)
        except MemoryError:
            raise
        except Exception as error:  # transformers and tokenizers raise many kinds
            raise InputError(
                f"the checkpoint has no tokenizer that loads without running its code: {type(error).__name__}"
            ) from error


def _converse(tokenizer: Any, question: str) -> tuple[list[int], int, str]:
    """The ids of the question and the built-in answer, where the answer starts, and how they were joined."""
    try:
        asked = [{"role": "user", "content": question}]
        opening = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(opening, add_special_tokens=False)["input_ids"]
        origin = "through the chat template"
    except Exception:  # there is no template, or it refuses this conversation
        ids = tokenizer(f"{question}\n")["input_ids"]
        origin = "as plain text (no usable chat template)"
    return [*ids, *tokenizer(ANSWER, add_special_tokens=False)["input_ids"]], len(ids), origin
