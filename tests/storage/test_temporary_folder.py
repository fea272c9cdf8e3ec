import pytest

import reshard
from tests.support import plain_model


def test_a_relative_target_in_a_ray_jobs_folder_is_refused(tmp_path, monkeypatch):
    model = plain_model.save(tmp_path / "model", ffn=256, layers=1)
    job = tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_0123"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    for target, report in [("out", None), ("./a/out", None), (tmp_path / "out", "report.html")]:
        with pytest.raises(reshard.InputError, match="Ray job's temporary folder"):
            reshard.convert(model, target, "hf", report=report)
    assert not list(job.iterdir())
    reshard.convert(model, "../../../../out", "hf")
    assert (tmp_path / "out/config.json").exists()
