"""The verdict of each cell of the matrix. The tests assert it, and docs/contributing/engines.md explains the letters.

A cell's three letters are those of vLLM, SGLang and transformers. After a change, run python -m tests.engines.table.
"""

from pathlib import Path
from typing import NamedTuple

from reshard.engines import SGLANG, TRANSFORMERS, VLLM

LOADERS = (VLLM, SGLANG, TRANSFORMERS)
UNJUDGED = "-"  # each such cell has an Obstacle
NOT_RUN = "."
CONTROL = "twin"  # the form that is judged as it is, with no conversion
TOWERS_ALONE = {"internvl_vision", "intern_vit_6b"}  # no engine serves one


class Obstacle(NamedTuple):
    """Why some cells are not judged. If it stops the twin, that loader is not tried on the row."""

    loader: str
    rows: tuple[str, ...]  # none is any
    symptom: str  # a part of the loader's verdict, so that another failure does not pass for this one
    reason: str
    forms: tuple[str, ...] = (CONTROL,)


OBSTACLES = (
    Obstacle(
        VLLM, ("internvl_chat",), "does not recognize", "its config class is code that comes with the published model."
    ),
    Obstacle(VLLM, ("muse_spark",), "num_shared_experts", "it reads config keys that transformers does not write."),
    *(
        Obstacle(engine, ("mimo_v2",), "does not recognize", "its config class comes with the published model.")
        for engine in (VLLM, SGLANG)
    ),
    *(
        Obstacle(engine, ("step3p7",), "per-layer attribute", "it fails on the config class that transformers has.")
        for engine in (VLLM, SGLANG)
    ),
    Obstacle(SGLANG, ("kimi_k3",), "requires CUDA support", "it makes CUDA streams as it builds the model."),
    Obstacle(TRANSFORMERS, ("internvl_chat", "kimi_k2", "kimi_k3"), "does not recognize", "it lacks the family."),
    Obstacle(
        TRANSFORMERS,
        ("gpt_oss",),
        "gpt-oss-triton-kernels",
        "it fetches a kernel from the Hub, and the tests are offline.",
        ("mxfp4",),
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
