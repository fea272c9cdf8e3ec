"""Where a pipeline layout may have its MTP layers. Megatron's own class is the judge."""

import pytest

import reshard
from reshard.errors import InputError
from tests.support import golden

pytestmark = pytest.mark.slow


def takes(refusal, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except refusal as error:
        assert "virtual" in str(error) or "always in the last" in str(error)
        return False
    return True


@pytest.mark.parametrize(("text", "is_legal"), [("Et|tm||L", False), ("E|t|tm|L", True), ("E|t|t|mL", True)])
def test_a_layout_is_taken_only_if_megatron_takes_it(text, is_legal, tmp_path):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    source = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path) / "hf"
    assert takes(AssertionError, PipelineParallelLayerLayout(text, 2).validate_layer_layout, 2, 1) == is_legal
    assert takes(InputError, reshard.plan, source, to="megatron", pp=2, pipeline_layout=text) == is_legal
