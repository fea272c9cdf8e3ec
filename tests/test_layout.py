import re
import shlex

import pytest

from reshard.errors import InputError
from reshard.layout import Layout, expand


@pytest.mark.parametrize(
    ("options", "layers", "counts"),
    [
        ({"pp": 2, "vpp": 2}, 8, [2, 2, 2, 2]),
        ({"pp": 3, "first_stage_layers": 1}, 7, [1, 3, 3]),
        ({"pp": 3, "last_stage_layers": 1}, 7, [3, 3, 1]),
        ({"pp": 3, "vpp": 2, "first_stage_layers": 2, "last_stage_layers": 4}, 12, [1, 3, 2, 1, 3, 2]),
        ({"pp": 2, "vpp": 2, "count_embedding": True, "count_loss": True}, 6, [1, 2, 2, 1]),
        ({"pp": 4, "pipeline_layout": "Et|tt|tt|L"}, 5, [1, 2, 2, 0]),
        ({"pp": 2, "pipeline_layout": "Et*3|(tt|)*2,tL"}, 8, [3, 2, 2, 1]),
    ],
)
def test_layers_are_dealt_out_in_order(options, layers, counts):
    stages = Layout(**options).stages(layers)
    assert [len(stage.layers) for stage in stages] == counts
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
    assert [stage.pp for stage in stages] == [i % options["pp"] for i in range(len(counts))]


@pytest.mark.parametrize("layers", [5, 61, 94])
@pytest.mark.parametrize(("pp", "vpp"), [(3, 1), (4, 1), (8, 1), (16, 1), (4, 2), (8, 4)])
def test_the_flags_that_a_refusal_gives_do_work(layers, pp, vpp):
    with pytest.raises(InputError) as refusal:
        Layout(pp=pp, vpp=vpp).stages(layers)
    words = shlex.split(re.search(r"Add (.*?)(, or --pp .*)?\.$", str(refusal.value))[1])
    added = {
        flag[2:].replace("-", "_"): int(v) if v.isdigit() else v
        for flag, v in zip(words[::2], words[1::2], strict=True)
    }
    assert sum(len(stage.layers) for stage in Layout(pp=pp, vpp=vpp, **added).stages(layers)) == layers


@pytest.mark.parametrize("text", ["", "Ex|L", "E(t|L", "Et*|L", "E((t)*2)*2L"])
def test_a_bad_layout_string_is_refused(text):
    with pytest.raises(InputError, match="cannot be read"):
        expand(text)


@pytest.mark.parametrize("text", ["tE|tL", "Et|Lt", "|Ett|L|"])
def test_a_layout_out_of_order_is_refused(text):
    with pytest.raises(InputError, match="out of order"):
        Layout(pp=2, pipeline_layout=text).stages(2)


def test_the_remedy_replaces_placement_flags_that_it_would_clash_with():
    with pytest.raises(InputError, match="Replace the placement flags with --pipeline-layout"):
        Layout(pp=4, vpp=2, count_embedding=True).stages(61)
    with pytest.raises(InputError, match="fewer stages than the model has layers"):
        Layout(pp=1024, vpp=1024).stages(61)
