"""The cases of each large matrix that `make test` runs. `make test-all` runs them all."""

from tests.sampling import each, only

SAMPLE = {
    "tests/actors/test_checkout.py": {"test_the_workers_run_the_checkouts_copy": only("submitted-verifiers")},
    "tests/edits/test_cuts.py": {"test_each_kept_layer_computes_what_it_did": lambda cases: cases[::3]},
    "tests/edits/test_set_values.py": {
        "test_whatever_is_allowed_loads_and_runs": only("llama", "deepseek_v3", "bridge_gemma4")
    },
    "tests/engines/test_adapters.py": {
        "test_an_engine_applies_every_module_that_is_listed_for_it": only("sglang-qwen3_moe"),
        "test_peft_joins_the_factors_by_expert": only("mixtral-unequal"),
        "test_what_an_engine_would_skip_needs_a_loader": only("sglang-alpha", "vllm-renamed"),
        "test_what_an_engine_would_stop_at_is_a_warning": only("vllm-norm"),
    },
    "tests/engines/test_configs.py": {
        "test_a_cut_has_the_periodic_keys_of_its_layers": only("qwen3_5_moe_text", "llama4"),
        "test_a_cut_is_refused_for_an_engine_that_would_misload_it": only("gpt_oss"),
        "test_a_config_made_from_bridges_settings_has_the_keys": only(
            "vllm-glm4_moe_lite-first_k_dense_replace", "sglang-hy_v3-qk_norm"
        ),
    },
    "tests/engines/test_matrix.py": {
        "test_each_cell": only("deepseek_v3-no-like", "deepseek_v3-parts", "deepseek_v3-int4", "qwen3_moe-mxfp8")
    },
    "tests/engines/test_quantised.py": {
        "test_granites_plain_experts_stay_plain": only("vllm-fp8", "sglang-nvfp4"),
        "test_engines_find_their_own_names_for_plain_modules": only(
            "vllm-gemma4-fp8-experts", "sglang-mixtral-int4-layers.1"
        ),
        "test_transformers_finds_its_own_names_for_plain_modules": only("nemotron_h"),
        "test_a_llama_in_8_bits_loads_everywhere": only("transformers-fp8", "vllm-mxfp8", "sglang-fp8-ue8m0"),
        "test_vllm_drafts_with_the_mtp_layer_of_nvfp4": only("deepseek_v3"),
        "test_sglang_drafts_with_a_quantised_models_mtp_layer": only("glm4_moe-nvfp4"),
    },
    "tests/engines/test_saves.py": {
        "test_a_megatron_save_in_several_shards": only("vllm-llama_tp2pp2"),
        "test_a_trainers_save": only("sglang-verl_fsdp2_qwen3_moe"),
        "test_nanotrons_save": only("sglang-nanotron_llama_tp2"),
        "test_dtype_like_gives_the_releases_form": only("vllm-modelopt_nvfp4"),
    },
    "tests/engines/test_twins.py": {
        "test_the_twin_and_its_export_with_like": only("vllm-kimi_k25"),
        "test_a_config_that_reshard_writes": only("vllm-deepseek_v4", "sglang-mimo_v2_flash"),
    },
    "tests/families/test_families.py": {
        "test_a_config_with_any_value_spoilt_is_planned_or_refused": only("llama", "deepseek_v3")
    },
    "tests/families/test_settings.py": {
        "test_the_verdict_on_each_changed_field_agrees_with_the_logits": only("llama", "mistral", "deepseek_v3")
    },
    "tests/formats/hf/test_engine_config.py": {
        "test_a_made_config_is_the_twins_model_and_has_no_unknown_key": lambda cases: cases[::3]
    },
    "tests/formats/hf/test_loaded_keys.py": {
        "test_transformers_reads_the_export_by_way_of_megatron": lambda cases: cases[::4]
    },
    "tests/formats/megatron/optimizer/test_families.py": {
        "test_it_loaded_every_weight": only("bridge_glm_moe_dsa", "bridge_deepseek_v4"),
        "test_the_model_that_the_flags_describe_computes_what_the_twin_does": only("bridge_glm_moe_dsa"),
        "test_its_flat_buffers_give_the_state_that_it_saved_by_name": only("bridge_glm_moe_dsa", "bridge_deepseek_v4"),
        "test_it_resumes_from_our_output_at_another_layout": only("bridge_glm_moe_dsa"),
    },
    "tests/formats/megatron/optimizer/test_layouts.py": {
        "test_every_form_gives_the_state_that_megatron_saved_by_name": lambda cases: cases[:3] + cases[-3:]
    },
    "tests/formats/megatron/optimizer/test_mup.py": {
        "test_an_export_of_another_family_has_the_factors_in_its_weights": only("qwen2", "qwen3", "deepseek_v3")
    },
    "tests/formats/megatron/optimizer/test_resume.py": {"test_training_goes_on_as_if_uninterrupted": only("EP2-EP1")},
    "tests/formats/megatron/test_fields.py": {"test_every_field_is_classified": only("megatron-newest")},
    "tests/forward/test_eval.py": {"test_the_loss_is_that_of_transformers": each("to")},
    "tests/forward/test_faults.py": {
        "test_a_planted_fault_is_located": each("fault"),
        "test_a_clean_conversion_passes": each("variant"),
    },
    "tests/forward/test_peers.py": {
        "test_a_peers_checkpoint_matches_its_twin": lambda cases: cases[::4],
        "test_our_pipeline_matches_the_twin": lambda cases: cases[2::5],
        "test_the_gpu_path": only("engine-fp32-bridge_deepseek_v4", "engine-fp32-bridge_nemotron_h"),
        "test_a_planted_fault_is_located": lambda cases: cases[::3],
    },
    "tests/forward/test_goldens.py": {"test_each_matches_its_twin": lambda cases: cases[::3]},
    "tests/forward/test_newest_megatron.py": {"test_language_models": lambda cases: cases[::3]},
    "tests/forward/test_preflight.py": {
        "test_apex_a_broken_engine_and_its_switches_do_not_stop_cpu_ranks": only("newest")
    },
    "tests/forward/test_pretend_gpu.py": {
        "test_a_clean_conversion_passes": each("ranks"),
        "test_qwen3_next": only("newest-torch_dist"),
    },
    "tests/forward/vision/test_vision_language.py": {
        "test_each_family_passes_at_tp2_and_comes_back_bit_for_bit": each("family"),
    },
    "tests/api/test_every_family.py": {
        "test_a_peers_save_is_inspected_compared_and_verified": lambda cases: cases[::3],
        "test_another_layout_holds_the_same_model": lambda cases: cases[::3],
        "test_mtp_layers_can_be_dropped": lambda cases: cases[1::3],
        "test_a_merged_adapter_computes_what_peft_computes": lambda cases: cases[2::3],
    },
    "tests/oracle/test_core_loads.py": {
        "test_both_specs_with_transformer_engine": lambda cases: cases[::2],
        "test_local_spec_without_transformer_engine": lambda cases: cases[1::2],
        "test_rank_files_at_every_kind_of_layout": lambda cases: cases[::3],
    },
    "tests/oracle/test_megatron_lm.py": {
        "test_every_family": each("family"),
        "test_rank_files": only("vpp", "experts", "mtp"),
        "test_rope_scaling": only("llama3", "yarn", "latent yarn"),
        "test_granite_needs_each_of_its_flags": only("--mup-output-mult"),
    },
    "tests/planner/test_plans.py": {"test_a_real_run_matches_its_plan": each("source", "to")},
    "tests/search/test_draws.py": {
        "test_megatron_lm_loads_what_it_saved_at_another_layout": only("144", "156"),
        "test_the_oldest_megatron_core_does_and_the_forward_check_agrees": only("6"),
    },
    "tests/run/test_kills.py": {"test_killed_before_every_step_of_replacing_a_folder": only("hf")},
}
