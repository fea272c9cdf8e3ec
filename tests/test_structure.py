"""The project's own rules: no circle of imports, no folded code, and no sample that names a case in vain."""

import graphlib
import subprocess
import sys

import grimp
import pytest

from tests.support.offline import ROOT


@pytest.fixture
def imports():
    """What each module imports. grimp sees imports inside functions too."""
    graph = grimp.build_graph("reshard", "reshard_actors", cache_dir=None)
    return {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}


def test_no_files_import_each_other_in_a_circle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("reshard.pieces") < order.index("reshard.api.convert")


def test_a_planted_circle_is_noticed(imports):
    imports["reshard.pieces"].add("reshard.api.convert")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


def check_style(folder, source):
    (folder / "module.py").write_text(source)
    return subprocess.run([sys.executable, ROOT / "scripts/check-style", folder], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("names = ['a'] * bool(x)", "not a product"),
        ("ending = 's' * (count != 1)", "not a product"),
        ("a, b = x, y", "one value a line"),
        ("for x in xs if wanted else (): pass", "outside the loop"),
        ("a = 1 if x else 2 if y else 3", "inside another"),
        ("print(a := 1)", "a line of its own"),
        ("class Run: pass\nclass _Run: pass", "a name of its own"),
    ],
)
def test_folded_code_is_refused(source, advice, tmp_path):
    result = check_style(tmp_path, source)
    assert result.returncode == 1
    assert advice in result.stdout


def test_a_swap_and_a_tested_name_are_allowed(tmp_path):
    assert check_style(tmp_path, "a, b = b, a\nif found := search(): pass").returncode == 0


def test_a_sample_that_names_no_case_stops_the_run(tmp_path):
    marks = "@pytest.mark.parametrize('name', ['a', 'b'])\n@pytest.mark.sample('c')"
    (tmp_path / "test_planted.py").write_text(f"import pytest\n{marks}\ndef test_it(name): pass")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--collect-only", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.INTERRUPTED
    assert "Unknown: ['c']" in result.stdout
