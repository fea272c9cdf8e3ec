"""The parts of vLLM's plug-in that need no vLLM: what it costs to load, and which sources it takes for a model."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import reshard
from reshard.serving.served import ServedModel, open_for
from tests.engines import wide_twins
from tests.open.comparing import assert_as_exported
from tests.support import tiny
from tests.support.hub import mock_hub
from tests.support.offline import ROOT

YARN = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 4.0, "original_max_position_embeddings": 64}


def served(model, **settings):
    defaults = {"revision": None, "hf_config_path": None, "hf_overrides": {}, "runner_type": "generate"}
    return ServedModel.of(SimpleNamespace(model=str(model), **defaults | settings))


def test_the_entry_point_imports_next_to_nothing():
    script = """
import importlib.metadata, sys
before = set(sys.modules)
from reshard.serving.plugin import register
register()
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    modules = ["reshard", "reshard.errors", "reshard.serving", "reshard.serving.plugin", "reshard.version"]
    assert done.stdout.split() == modules


def test_a_vllm_that_the_plug_in_does_not_fit_still_starts(tmp_path):
    (tmp_path / "vllm/model_executor").mkdir(parents=True)
    (tmp_path / "vllm/model_executor/model_loader.py").write_text("")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
sys.modules["torch"] = sys
from reshard.serving.plugin import register
register()
import vllm.model_executor.model_loader
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "cannot take --load-format reshard" in done.stderr


def test_a_model_on_the_hub_gives_its_form_at_its_revision_and_none_of_its_weights(tmp_path, monkeypatch):
    source = wide_twins.save(tmp_path / "source", "qwen3_moe")
    reshard.convert(source, tmp_path / "fp8", "hf", dtype="fp8", loader="vllm")
    with mock_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        hub.commit_folder(source)
        hub.commit_folder(tmp_path / "fp8", "refs/pr/1")
        with open_for(served("org/model", revision="refs/pr/1"), {"source": source}) as model:
            assert_as_exported(model, tmp_path / "fp8")
    ranges = [headers["Range"] for path, headers in hub.requests if "cdn" in str(path)]
    assert ranges and {span.partition("-")[0] for span in ranges} == {"bytes=0"}
    assert max(int(span.partition("-")[2]) for span in ranges) < 1 << 16  # the first request for a header


def test_overrides_may_change_settings_but_no_shape(tmp_path):
    model = tiny.save(tmp_path / "model", "llama")
    open_for(served(model, hf_overrides={"rope_parameters": YARN}), {"source": model}).close()
    deeper = served(model, hf_overrides={"num_hidden_layers": 3})
    with pytest.raises(reshard.InputError, match="layers is 2, not 3"):
        open_for(deeper, {"source": model})
    open_for(served(model, hf_overrides={"num_hidden_layers": 1}), {"source": model, "layers": [1]}).close()


def test_only_a_draft_model_needs_the_mtp_layers(tmp_path):
    model = wide_twins.save(tmp_path / "model", "glm4_moe", num_nextn_predict_layers=1)
    open_for(served(model), {"source": model, "mtp": "drop"}).close()
    open_for(served(model, runner_type="draft"), {"source": model}).close()
    with pytest.raises(reshard.InputError, match="mtp_layers is 0, not 1"):
        open_for(served(model, runner_type="draft"), {"source": model, "mtp": "drop"})
