"""The manual, tested against the code: its commands run, and its tables are whole."""

import dataclasses
import json
import re
import shlex
import shutil

import click
import pytest
import yaml

import reshard
from reshard.api import results
from reshard.api.choices import choices
from reshard.cli.app import app
from reshard.formats.registry import FORMATS
from reshard.forward.driver.evaluate import Evaluation
from reshard.options.table import OPTIONS
from tests.edits.helpers import trained
from tests.formats.trainers import saves
from tests.support import golden, tiny
from tests.support.command_line import run
from tests.support.offline import ROOT
from tests.support.presets import PRESETS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAGS = (ROOT / "docs/command-line.md").read_text()
RESULTS = {
    "convert": results.Conversion,
    "plan": results.Estimate,
    "inspect": results.Inspection,
    "verify": results.Verification,
    "diff": results.Difference,
    "args": results.Flags,
    "clean": results.Cleaning,
    "several iterations": results.Iterations,
}


def name_of(page):
    return str(page.relative_to(ROOT))


def commands(page):
    """The words after `reshard`, with each URL as a local folder."""
    text = "".join(re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL))
    lines = re.findall(r"(?:^|-- +)reshard (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [[re.sub(r"^\w+://", "", word) for word in shlex.split(line, comments=True)] for line in lines]


def moe(folder, layers):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "moe_intermediate_size": 128}
    return tiny.save(folder, "qwen3_moe", num_hidden_layers=layers, num_experts=8, **sizes)


def test_every_recipe_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reshard.convert(moe(tmp_path / "plain", 8), "model", "hf", dtype="fp8")
    (saves.unpack("verl_fsdp2_qwen3_moe", tmp_path).root / "verl").rename("verl-run")
    lora = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    (lora / "hf").rename("base")
    (lora / "adapter").rename("lora")
    release = (saves.field("mtp_stale_copies", tmp_path) / "in").rename(tmp_path / "glm")
    trained(release, tmp_path / "glm-trained", lambda key: ".layers.2." in key)
    reshard.convert("plain", "run", "megatron")
    for step in (100, 200):
        shutil.copytree("run/iter_0000001", f"run/iter_{step:07d}")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("200")
    found = commands("docs/recipes.md")
    assert found and [(words, ended[2]) for words in found if (ended := run(*words))[0]] == []


@pytest.mark.slow
def test_every_command_of_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moe(tmp_path / "Qwen/Qwen3-30B-A3B", 2)
    found = commands("README.md")
    assert found and [(words, ended[2]) for words in found if (ended := run(*words))[0]] == []


def gigabytes_a_rank(config, folder):
    """For the README's conversion of this model: the ranks, and the most that one holds in training."""
    (folder / "config.json").write_text(json.dumps(config))
    ((_, _, _, *flags),) = commands("README.md")
    layout = flags[: flags.index("--verify")]
    stages = json.loads(run("plan", folder / "config.json", *layout, "--json")[1])["ranks"]
    held = []
    for stage in stages:
        gradients = 4 * stage["parameters_per_rank"]  # Megatron sums them in fp32
        held.append(stage["weight_bytes_per_rank"] + gradients + stage["adam_bytes_per_rank"])
    return sum(stage["ranks"] for stage in stages), round(max(held) / 1e9)


def test_the_readmes_layout_fits_the_gpus_of_the_cluster(tmp_path):
    cluster = (ROOT / "cluster.yaml").read_text()
    nodes = yaml.safe_load(cluster)["available_node_types"]["verifier"]
    (memory,) = map(int, re.findall(r"H100 (\d+) GB", cluster))
    larger = PRESETS["qwen3-235b"]
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "moe_intermediate_size": 768}
    ranks, held = gigabytes_a_rank(larger | sizes, tmp_path)  # Qwen3-30B-A3B
    assert ranks == nodes["max_workers"] * nodes["resources"]["GPU"]
    assert held < memory * 2 / 3  # activations need the rest
    assert f"take {held} GB of its {memory}" in PAGES[0].read_text()
    assert gigabytes_a_rank(larger, tmp_path)[1] > memory


def test_the_flags_are_those_of_the_commands():
    options = [one for command in app.commands.values() for one in command.params if isinstance(one, click.Option)]
    rows = {
        flag: row
        for row in re.findall(r"^\| (`--.*)", FLAGS, re.MULTILINE)
        for flag in re.findall(r"`(--[\w-]+)", row.partition(" | ")[0])
    }
    assert rows.keys() == {option.opts[0] for option in options}
    for name, option in OPTIONS.items():
        assert [value for value in choices(name) if f"`{value}`" not in rows[option.flag]] == []
    assert {*re.findall(r"^reshard (\w+)", FLAGS, re.MULTILINE)} == app.commands.keys()


@pytest.mark.parametrize("name", RESULTS)
def test_the_json_keys_are_the_results_fields(name):
    (row,) = re.findall(rf"\*\*{name}\*\*.* gives? (.*)", FLAGS.partition("## JSON keys")[2])
    assert re.findall(r"`(\w+)`", row) == [field.name for field in dataclasses.fields(RESULTS[name])]


def test_the_json_keys_of_eval_are_in_its_page():
    paragraph = (ROOT / "docs/eval.md").read_text().partition("`--json` gives")[2].partition("\n\n")[0]
    keys = [field.name for field in dataclasses.fields(Evaluation) if field.name != "summary"]
    assert re.findall(r"`(\w+)`", paragraph) == keys


def test_the_readme_lists_every_format_and_whether_it_is_written():
    rows = re.findall(r"^\| `([\w-]+)` \|.*\| (yes|no) \|$", PAGES[0].read_text(), re.MULTILINE)
    assert dict(rows) == {name: "yes" if format.write else "no" for name, format in FORMATS.items()}


def test_help_is_grouped_by_topic():
    titles = re.findall(r"^(\w+):$", run("convert", "--help")[1], re.MULTILINE)
    assert {"Target", "Layout", "Source"} <= set(titles) and "Options" not in titles


def links(page):
    """Each link within the repository, as its file and its anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def long_cells(text):
    rows = re.findall(r"^\|.*", text, re.MULTILINE)
    return [cell.strip() for row in rows for cell in re.split(r"(?<!\\)\|", row) if len(cell.split()) > 25]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target, anchor) for target, anchor in links(page) if anchor and anchor not in anchors(target)] == []


@pytest.mark.parametrize("folder", ["docs", "docs/contributing"])
def test_each_index_links_every_page_of_its_folder(folder):
    index = ROOT / folder / "README.md"
    linked = {target for target, _ in links(index)}
    assert set(index.parent.glob("*.md")) - linked == {index}


def test_every_page_that_the_code_names_exists():
    source = "".join(path.read_text() for folder in ("reshard", "actors") for path in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_cell_of_a_table_has_more_than_25_words(page):
    assert long_cells(page.read_text()) == []


def test_a_long_cell_is_noticed():
    assert long_cells(f"| {'fits ' * 25}| {'long ' * 26}|") == [" ".join(["long"] * 26)]


def test_each_of_our_errors_in_the_manual_is_one_that_the_source_has():
    source = "".join(path.read_text() for folder in ("reshard", "actors") for path in (ROOT / folder).rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    ours = (ROOT / "docs/errors.md").read_text().partition("## From reshard")[2].partition("\n## ")[0]
    quoted = [text for row in re.findall(r"^\| (`.*?) \| ", ours, re.MULTILINE) for text in re.findall(r"`(.*?)`", row)]
    assert len(quoted) > 15 and [text for text in quoted if text not in source] == []
