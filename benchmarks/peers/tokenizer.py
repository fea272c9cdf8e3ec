"""A tokenizer for the models that the peers convert."""

from pathlib import Path

import tokenizers
import transformers


def write_tokenizer(path: Path) -> None:
    """The peers want one: 256 bytes and three special tokens."""
    special = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = [*special.values(), *sorted(byte_level.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(path)
