"""One row says all that there is to say of a Megatron setting."""

from collections import defaultdict
from dataclasses import replace

import pytest

from reshard.blocks import flag_forms
from reshard.blocks.megatron import When, block_gaps, kinds
from reshard.blocks.moe.megatron import MegatronMoe
from reshard.blocks.settings import UnlessDefault
from reshard.formats.megatron.args import known, table
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.unmapped import unmapped
from reshard.formats.megatron.args.write import megatron_args
from reshard.model import Arch, field_type

DENSE = Arch(layers=2, hidden=24, heads=4, kv_heads=4, head_dim=8, ffn=88, vocab=301, max_positions=64)
MOE = replace(DENSE, moe_layers=(0, 1), experts=4, top_k=2, expert_ffn=16)


def test_a_new_row_is_written_read_and_given_to_megatron_and_to_bridge(monkeypatch):
    arch = MOE.replace({"moe.latent": 8, "moe.latent_norms": True})
    assert read_arch(megatron_args(arch)) != arch

    row = UnlessDefault("moe_latent_norms", "moe.latent_norms", provided=True)
    monkeypatch.setattr(MegatronMoe, "SETTINGS", (*MegatronMoe.SETTINGS, row))
    args = megatron_args(arch)
    assert read_arch(args) == arch
    assert "--moe-latent-norms" in flags(args)
    assert table.provider_fields(args)["moe_latent_norms"] is True
    assert "moe_latent_norms" not in megatron_args(MOE)


def test_a_computed_argument_without_a_row_is_not_dropped(monkeypatch):
    rows = tuple(row for row in MegatronMoe.SETTINGS if row.argument != "moe_router_pre_softmax")
    monkeypatch.setattr(MegatronMoe, "SETTINGS", rows)
    with pytest.raises(LookupError, match="moe_router_pre_softmax"):
        megatron_args(MOE)


def test_every_row_names_a_field_that_exists():
    for field in table.FIELDS:
        assert field_type(field)


def test_the_rows_of_one_argument_agree():
    forms = defaultdict(set)
    defaults = defaultdict(set)
    for row in table.SETTINGS:
        forms[row.argument].add(row.flag)
        defaults[row.argument].add(row.default)
    for argument in table.ARGUMENTS:
        assert len(forms[argument] - {flag_forms.usual}) <= 1, argument
        assert len(defaults[argument] - {None}) <= 1, argument


def test_an_argument_with_a_row_is_known_and_is_not_listed_again():
    assert list(unmapped({"moe_router_topk": 2, "ple_seed": 1})) == []
    assert table.ARGUMENTS.isdisjoint(known.READ_WITHOUT_A_ROW.split())


def test_the_words_of_a_message_are_not_known_settings():
    assert list(unmapped({"scaling": 2.0})) == ["scaling"]


def test_each_kind_has_a_name_of_its_own():
    assert len({kind.__name__ for kind in kinds()}) == len(kinds())


def test_a_run_that_merged_its_streams_otherwise_is_a_conflict():
    arch = DENSE.replace({"mhc.streams": 4, "mhc.iterations": 20})
    saved = megatron_args(arch) | {"mhc_learned_output_contract": True}
    assert "mhc_learned_output_contract is False in the config but True" in conflicts(arch, saved)[0]


def test_a_beta_without_a_flag_is_a_gap_at_a_rope_base_of_one():
    scaling = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 1.0}
    arch = replace(DENSE, kv_rank=8, q_rank=8, rope_dim=8, v_dim=8, rope_theta=1.0, rope_scaling=scaling)
    assert [gap.name for gap in block_gaps(arch, When.COMMAND_LINE)] == ["beta_fast"]
