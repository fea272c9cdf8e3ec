"""The engines take MiMo-V2.5's config class from the release's own code, so here it has MiMo-V2-Flash's type.

Its `architectures` still choose their model of MiMo-V2.5.
"""

import pytest

import reshard
from tests.engines import remote_twins, twins
from tests.engines.verdict import MATCHES


@pytest.mark.sample("vllm")
def test_an_export_from_megatron_is_served(engine, tmp_path):
    twin = remote_twins.save(tmp_path / "twin", "mimo_v2")
    reshard.convert(twin, tmp_path / "mcore", "megatron", tp=2, accept="window")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", accept="window")
    served = remote_twins.as_mimo_v2_flash(tmp_path / "out", tmp_path / "served")
    right = remote_twins.as_mimo_v2_flash(twin, tmp_path / "right")
    verdict = engine.judge(served, against=right, **twins.OPTIONS["mimo_v2_flash"].get(engine.name, {}))
    assert verdict.outcome == MATCHES, verdict
