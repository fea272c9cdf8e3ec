"""Which of its format's variants a checkpoint is."""

from typing import NamedTuple


class FormatDetails(NamedTuple):
    """A field is None where it does not apply."""

    # Megatron's, with the values of the options of the same names.
    key_scheme: str | None = None
    layer_spec: str | None = None
    experts: str | None = None
    mtp_module: str | None = None
    loader: str | None = None  # this and the class are set only where the loaders hold the model differently
    model_class: str | None = None
    rope_interleaved: bool | None = None  # nanotron's
    zero_stage: str | None = None  # DeepSpeed's

    def as_text(self) -> dict[str, str]:
        """The fields that apply, as results and records show them."""
        return {name: str(value).lower() for name, value in self._asdict().items() if value is not None}
