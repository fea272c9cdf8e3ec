"""Ling 2 runs as transformers' sarvam_moe, which is the same model. The other generations have nothing to run as."""

import pytest

import reshard
from tests.forward.helpers import convert, located, open_side
from tests.support import golden, peers, weights

pytestmark = pytest.mark.slow


def assert_alike(result):
    assert not result["mismatches"], [mismatch["message"] for mismatch in result["mismatches"]]
    assert result["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize("name", ["bridge_bailing_moe_v2", "swift_bailing_moe"])
@pytest.mark.sample("swift_bailing_moe")
def test_a_peers_checkpoint_matches_its_twin(name, run, newest, tmp_path):
    root = peers.unpack(name, tmp_path)
    assert_alike(run(root / "hf", open_side(root / "torch_dist", like=root / "hf"), on=newest))


def test_keys_in_the_place_of_values_are_found(run, newest, tmp_path):
    twin = peers.unpack("swift_bailing_moe", tmp_path) / "hf"
    target = convert(twin, tmp_path / "out")

    def swap(tensors):
        fused = tensors["model.layers.2.attention.query_key_value.weight"]
        fused[64:] = fused[64:].roll(32, 0)

    weights.edit(twin, swap)
    assert located(run(twin, target, on=newest)) == (2, "attention", None)


@pytest.mark.parametrize(
    ("name", "to", "words"),
    [
        ("generations/swift_ling1", "megatron", "no BailingMoeForCausalLM"),
        ("frontier/swift_bailing_hybrid", "hf", "no BailingMoeV2_5ForCausalLM"),
        ("frontier/bridge_inkling2", "hf", "forward check"),
    ],
)
@pytest.mark.sample("frontier/swift_bailing_hybrid-hf-no BailingMoeV2_5ForCausalLM")
def test_a_model_that_the_check_cannot_run_is_refused(name, to, words, tmp_path):
    with pytest.raises(reshard.InputError, match=words):
        reshard.convert(golden.unpack(name, tmp_path) / "hf", tmp_path / "out", to, verify="forward")
    assert not (tmp_path / "out").exists()
