"""Where a Hugging Face config keeps things: the language model's keys, and the type of the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from reshard.dtypes import DTYPES, FROM_TORCH, PLAIN_FLOATS

LANGUAGE_PARTS = ("text_config", "llm_config")  # where a vision-language config keeps the language model's keys
QUANTISATION = "quantization_config"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's, and 4's

Document = TypeVar("Document", bound=Mapping[str, Any])


@dataclass(frozen=True)
class ModelConfig(Generic[Document]):
    """A view of config.json. It never changes its document: each `with_` method returns a new one."""

    document: Document

    @property
    def language_key(self) -> str | None:
        """The key of the language model's part, or None where that model's keys are at the top."""
        for key in LANGUAGE_PARTS:
            if isinstance(self.document.get(key), dict):
                return key
        return None

    @property
    def language(self) -> Document:
        """The language model's keys, whether they are nested or not. This is the document's own part, and no copy."""
        key = self.language_key
        return self.document if key is None else self.document[key]

    def values_of(self, key: str) -> list[Any]:
        """The values that this key has at the top and in any part, such as a tower's. Null is no value."""
        parts: list[Mapping[str, Any]] = [self.document]
        parts += [part for part in self.document.values() if isinstance(part, dict)]
        return [part[key] for part in parts if part.get(key) is not None]

    def with_language(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """The document with these keys in place of the language model's."""
        key = self.language_key
        if key is None:
            return dict(part)
        return {**self.document, key: dict(part)}

    def with_language_keys(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The document with these keys of the language model set, and with them any copies at the top."""
        copies = {key: value for key, value in changes.items() if key in self.document}
        return self.with_language({**self.language, **changes}) | copies

    def with_written(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The document with keys set that are named as a family writes them: `key`, or `part.key`.

        A part's key goes to the top of a document that lacks the part, since older configs are flat.
        """
        document = dict(self.document)
        for name, value in values.items():
            part, _, key = name.rpartition(".")
            if isinstance(document.get(part), dict):
                document[part] = document[part] | {key: value}
            else:
                document[key] = value
        return document

    @property
    def dtype(self) -> str | None:
        """The type that is named at the top, if reshard knows it."""
        name = self.document.get("dtype") or self.document.get("torch_dtype")
        return FROM_TORCH.get(str(name))

    @property
    def has_dtype_key(self) -> bool:
        return any(key in self.document for key in DTYPE_KEYS)

    def would_round(self, dtype: str) -> bool:
        """Whether transformers would round a language model of this type, by loading it in the one that is named."""
        for part in (self.document, self.language):
            for key in DTYPE_KEYS:
                if _float_named(part.get(key)) not in (None, dtype, "fp32", "fp64"):
                    return True
        return False

    def with_dtype(self, dtype: str) -> dict[str, Any]:
        """The document with this type at its top, and in each of its parts that names one."""
        name = DTYPES[dtype].torch
        keys = [key for key in DTYPE_KEYS if key in self.document] or ["torch_dtype"]
        return _retyped(self.document, name) | dict.fromkeys(keys, name)


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Every value that is no object, by its dotted name."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            values |= {f"{key}.{inner}": nested for inner, nested in flattened(value).items()}
        else:
            values[key] = value
    return values


def _float_named(name: object) -> str | None:
    """The plain float that a config's value names, as "bfloat16" and "torch.bfloat16" both do."""
    dtype = FROM_TORCH.get(str(name).removeprefix("torch."))
    return dtype if dtype in PLAIN_FLOATS else None


def _retyped(part: Mapping[str, Any], name: str) -> dict[str, Any]:
    changed = dict(part)
    for key, value in part.items():
        if key in DTYPE_KEYS and _float_named(value):
            changed[key] = name
        elif isinstance(value, dict) and key != QUANTISATION:
            changed[key] = _retyped(value, name)
    return changed
