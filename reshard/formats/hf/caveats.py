"""What a Hugging Face target cannot say of a model."""

from reshard.errors import InputError
from reshard.families.family import Fused
from reshard.formats.checkpoint import Description
from reshard.formats.left_out import unknown_settings


def caveats(model: Description) -> list[str]:
    """Warnings, or a refusal."""
    family, arch = model.family, model.arch
    if family.read(model.config).rope_fraction != arch.rope_fraction:
        raise InputError(
            f"The checkpoint was saved with rotary_percent {arch.rope_fraction}, but transformers' {family.model_type} "
            "rotates the whole head, whatever partial_rotary_factor says. Use --to megatron or --to megatron-legacy."
        )
    notes = [*model.origin.differences, *unknown_settings("transformers", saved=model.origin.unmapped)]
    written = family.names.get("experts.down")
    transposed = isinstance(written, Fused) and written._replace(transposed=True)
    if written != transposed and any(names.get("experts.down") == transposed for names in family.other_names):
        notes.append(
            "An expert's matrix is square, so the experts were written as transformers 5 holds them. transformers 4, "
            "vLLM and SGLang expect them transposed, and will not load them."
        )
    return notes
