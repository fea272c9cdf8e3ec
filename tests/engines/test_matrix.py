"""Family by form by loader: each cell is what tests/engines/expected.py says. The manual shows the same table."""

import functools
import shutil

import pytest

import reshard
from reshard.api.choices import choices
from reshard.formats.hf import engine_config
from tests.engines import cells, expected, models
from tests.engines.forms import FORMS, KINDS, Row
from tests.engines.judge import Transformers
from tests.support import weights

CASES = [(row, form) for row, forms in expected.CELLS.items() for form in forms]


@pytest.fixture(scope="module")
def loaders(vllm, sglang):
    return [vllm, sglang, Transformers()]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """The cases of a row follow one another, so only the last row is kept."""
    folder = tmp_path_factory.mktemp("rows") / "row"

    @functools.lru_cache(maxsize=1)
    def make(name):
        shutil.rmtree(folder, ignore_errors=True)
        return Row(name, folder)

    return make


@pytest.fixture
def scratch(tmp_path):
    """All the cases' outputs together would take gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def differences(row, form, loader, found):
    """Say how a cell differs from the expected one. One that cannot be judged must fail for its reason."""
    wanted = expected.letter(row, form, loader.name)
    if wanted == expected.UNJUDGED:
        if expected.obstacle(row, form, loader.name).symptom in found.detail:
            return []
    elif wanted == found.letter:
        return []
    return [f"{loader.name}: {found.letter} in place of {wanted}. {found.detail}"]


@pytest.mark.parametrize(("row", "form"), CASES)
@pytest.mark.sample("deepseek_v3-no-like", "deepseek_v3-parts", "deepseek_v3-int4", "qwen3_moe-mxfp8")
def test_each_cell(row, form, loaders, rows, scratch):
    cell = cells.Cell(rows(row), form, scratch)
    wrong = []
    for loader in loaders:
        if expected.is_run(row, form, loader.name):
            found = cell.find(loader, with_parts=expected.has_parts(row, loader.name))
            wrong += differences(row, form, loader, found)
    assert not wrong, "\n".join(wrong)


def test_every_family_and_every_dtype_is_in_the_matrix():
    assert {row.removesuffix(models.CLASSIFIER) for row in expected.CELLS} == KINDS.keys() - expected.TOWERS_ALONE
    assert list(FORMS) == expected.COLUMNS
    # The twins are in bf16, merged adapters are written in fp32, and test_saves.py has `like`.
    assert set(choices("dtype")) - FORMS.keys() == {"keep", "bf16", "fp32"}


def test_a_cell_shows_a_wrong_export(sglang, rows, scratch, monkeypatch):
    convert = reshard.convert

    def with_another_theta(source, target, to, **options):
        result = convert(source, target, to, **options)
        weights.edit_config(target, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
        return result

    cell = cells.Cell(rows("qwen3"), "like", scratch)
    monkeypatch.setattr(reshard, "convert", with_another_theta)
    assert differences("qwen3", "like", sglang, cell.find(sglang, with_parts=False)) != []


def test_a_cell_shows_a_forward_that_stops_where_the_twins_does_not(sglang, rows, scratch, monkeypatch):
    gemma4 = rows("gemma4")
    monkeypatch.setattr(engine_config, "mended", lambda model, is_new: (model.config, []))  # so nothing is refused
    found = cells.Cell(gemma4, "cut", scratch).find(sglang, with_parts=False)
    assert found.letter == "X"
    assert "at least one SWA layer" in found.detail
