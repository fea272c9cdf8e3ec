"""The verdict of each cell of the matrix. The tests assert it, and docs/engines.md shows it and explains the letters.

A cell's three letters are those of vLLM, SGLang and transformers. After a change, run python -m tests.engines.table.
"""

from pathlib import Path
from typing import NamedTuple

from reshard.engines import SGLANG, TRANSFORMERS, VLLM

LOADERS = (VLLM, SGLANG, TRANSFORMERS)
UNJUDGED = "-"
FAULT = "X"
EXPLAINED = (UNJUDGED, FAULT)  # each such cell has an Obstacle
NOT_RUN = "."
CONTROL = "twin"  # the form that is judged as it is, with no conversion
TOWERS_ALONE = {"internvl_vision", "intern_vit_6b"}  # no engine serves one


class Obstacle(NamedTuple):
    """Why some cells are not right or not judged. If it stops the twin, that loader is not tried on the row."""

    loader: str
    rows: tuple[str, ...]  # none is any
    symptom: str  # a part of the loader's verdict, so that another failure does not pass for this one
    reason: str
    forms: tuple[str, ...] = (CONTROL,)


OBSTACLES = (
    Obstacle(VLLM, ("internvl_chat",), "does not recognize", "its config class is code that comes with a release."),
    Obstacle(VLLM, ("muse_spark",), "num_shared_experts", "it reads config keys that transformers does not write."),
    Obstacle(TRANSFORMERS, ("internvl_chat", "kimi_k2"), "does not recognize", "it lacks the family."),
    Obstacle(
        TRANSFORMERS,
        ("gpt_oss",),
        "gpt-oss-triton-kernels",
        "it fetches a kernel from the Hub, and the tests are offline.",
        ("mxfp4",),
    ),
    Obstacle(
        TRANSFORMERS,
        ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"),
        "wrong; error",
        "on a CPU it decodes FP8 wrongly where a matrix's rows are not whole blocks, as in MLA's down projection.",
        ("fp8", "fp8-ue8m0"),
    ),
    Obstacle(TRANSFORMERS, ("mimo_v2_flash",), "mismatched", "it stops at a cut without the first layer.", ("cut",)),
    Obstacle(VLLM, ("hy_v3",), "must match the size", "the model loads, and its MTP draft does not.", ("nvfp4",)),
    Obstacle(SGLANG, ("gemma4", "gpt_oss"), "at least one SWA layer", "it needs a layer that slides.", ("cut",)),
    Obstacle(SGLANG, ("internvl_chat",), "must match the size", "it stops at a matrix's shape.", ("nvfp4",)),
    Obstacle(SGLANG, ("olmoe",), "wrong; error", "the logits are 5% off, with no error.", ("nvfp4",)),
    Obstacle(
        SGLANG,
        ("nemotron_h",),
        "Padding the loaded weight failed",
        "it cannot split Mamba's quantised input projection.",
        ("fp8", "mxfp8", "nvfp4"),
    ),
)


def _read_cells() -> tuple[list[str], dict[str, dict[str, str]]]:
    header, *lines = Path(__file__).with_name("expected.txt").read_text().splitlines()
    columns = header.split()[1:]
    cells = {}
    for line in lines:
        row, *verdicts = line.split()
        pairs = zip(columns, verdicts, strict=True)
        cells[row] = {form: letters for form, letters in pairs if set(letters) != {NOT_RUN}}
    return columns, cells


COLUMNS, CELLS = _read_cells()


def letter(row: str, form: str, loader: str) -> str:
    if form not in CELLS[row]:
        return NOT_RUN
    return CELLS[row][form][LOADERS.index(loader)]


def is_run(row: str, form: str, loader: str) -> bool:
    if form != CONTROL and letter(row, CONTROL, loader) == UNJUDGED:
        return False
    return letter(row, form, loader) != NOT_RUN


def has_parts(row: str, loader: str) -> bool:
    """Whether the loader loads the family's vision tower or its MTP draft model."""
    return letter(row, "parts", loader) == "L"


def obstacle(row: str, form: str, loader: str) -> Obstacle:
    for known in OBSTACLES:
        if known.loader == loader and form in known.forms and (row in known.rows or not known.rows):
            return known
    raise LookupError(f"No reason is given why {loader} cannot judge {row} as {form}")
