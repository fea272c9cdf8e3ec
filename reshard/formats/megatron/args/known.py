"""The settings that Megatron-LM, Megatron Bridge, ms-swift or slime is known to save, and that have no row.

They are listed by what they mean for a model. refused.py has those that are refused.
"""

# Other tools' names for settings that have a row, and what is read for the vocabulary, the head or a record.
READ_WITHOUT_A_ROW = """
    encoder_num_layers padded_vocab_size seq_length max_length share_embeddings_and_output_weights task_type num_labels
    layernorm_epsilon activation_func gated_linear_unit use_rotary_position_embeddings scale_factor low_freq_factor
    high_freq_factor old_context_len seq_len_interpolation_factor yarn_rotary_scaling_factor yarn_mscale
    yarn_mscale_all_dim num_moe_experts moe_router_topk_limited_devices hybrid_override_pattern layer_letters
    reshard_crossed_from reshard_loader reshard_trained reshard_tokens mup_*
"""
# These change the model when they are set, in evaluation too, and no config has a place for them.
HARMLESS_WHEN_OFF = """
    moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_router_force_load_balancing moe_router_force_biased
    mtp_shared_weights mtp_hybrid_override_pattern is_hybrid_model
    hybrid_attention_ratio hybrid_mlp_ratio heterogeneous_block_specs heterogeneous_layers_config_encoded_json
    wide_residual wide_residual_num_streams retro_add_retriever transformations yaml_cfg spec
    transformer_layer_spec mtp_layer_spec mtp_layer_spec_transform moe_input_jitter_eps
    post_self_attn_layernorm post_mlp_layernorm use_gated_attention custom_model_provider_path custom_megatron_init_path
    enable_gpt_oss export_kv_cache_quant export_moe_apply_probs_on_input export_num_eagle_layers export_num_medusa_heads
    export_offline_model export_qk_l2_norm export_quant_cfg export_real_quant_cfg export_num_mtp
    enable_hyper_connections moe_n_hash_layers
"""
# None of these changes what given weights compute, beyond rounding. A star stands for any ending.
HARMLESS = {
    "logs, profiles and fault tolerance": """
        adlr_* app_tag_* check_* error_injection_* exit_* fault_injector_* flight_recorder_* inprocess_* log_* logging_*
        moe_routing_trace_* one_logger_* otel_* profile* pytorch_profiler_* straggler_* swanlab_* tensorboard_*
        timing_log_* wandb_* barrier_with_L1_time calc_ft_timeouts config_logger_dir disable_straggler_on_startup
        dump_param_to_param_group_map enable_ft_package enable_one_logger fake_process_group ft_num_warmup_iters
        gpu_sniff_test_interval memory_snapshot_path moe_per_layer_logging nvtx_ranges record_memory_history
        record_shapes rerun_mode result_rejected_tracker_filename run_workload_inspector_server sft_loss_log_mode
        sft_mock_dataset_config_json sft_tokenizer_prompt_format spiky_loss_factor tensor_metrics test_mode timers
        use_nsys_profiler verify_integrity
    """,
    "how far a run has come": """
        _latest_batch_num_sequences _sequences_this_iteration_on_rank allow_transformer_engine do_test do_train do_valid
        is_training iteration num_floating_point_operations_so_far to_test
    """,
    "ModelOpt's, which every run saves where that is installed": """
        export_kd_* finetune_* export_default_te_spec export_force_local_attention export_legacy_megatron
        export_draft_vocab_size export_eagle_algorithm export_freeze_mtp export_model_type export_te_mcore_model
        lsq_scale_lr modelopt_enabled qad_train_target
    """,
    "Megatron-LM's own converter": """
        loader_transformer_impl megatron_path saver_transformer_impl target_expert_parallel_size
        target_pipeline_parallel_size target_tensor_parallel_size true_vocab_size
    """,
    "settings that nothing reads, or that the tensors prove": """
        decoder_sparse_step linear_attention_type mlp_only_layers moe_token_dropping
    """,
    "saving and loading": """
        async_* ckpt_* dist_ckpt_* load_* no_load_* no_save_* non_persistent_* replication* save_* _builder_ _target_
        auto_detect_ckpt_format curr_iteration disable_msc_deprecated enable_msc extra_checkpoint_metadata finetune
        hetereogenous_dist_checkpoint hf_model_id hf_model_revision hf_model_text_only load moe_upcycling_granularity
        moe_use_upcycling override_ckpt_iteration pretrained_checkpoint restore_modelopt_state save stream_ckpt_dequant
        transformer trust_remote_code use_checkpoint_args use_checkpoint_opt_param_scheduler use_dist_ckpt
        use_dist_ckpt_deprecated use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
        use_tokenizer_model_from_checkpoint_args
    """,
    "data and the tokenizer": """
        consumed_* data_* dataloader_* dataset* eval_* fim_* null_tokenizer_* packing* tiktoken_* tokenizer_* train_*
        val_* valid_* _is_global_batch_size_explicitly_specified allow_ambiguous_pad_tokens batch_size bos_token_id
        chat_template create_attention_mask_in_dataloader decrease_batch_size_if_needed encoder_seq_length eod_mask_loss
        eos_token_id full_validation global_batch_size iterations_to_skip legacy_tokenizer max_steps merge_file
        metadata_path micro_batch_size mid_level_dataset_surplus mmap_bin_files mmap_warmup mock_data
        mtp_normalize_loss_by_main_tokens multiple_validation_sets num_dataset_builder_threads num_speculative_tokens
        num_workers object_storage_cache_path pad_token_id pad_vocab_size per_dataset_sequences_path
        per_split_data_args_path persistent_workers phase_transition_iterations pin_memory rampup_batch_size
        renormalize_blend_weights reset_attention_mask reset_position_ids s3_cache_path seed sft should_pad_vocab
        skip_train skipped_train_samples special_tokens split start_eval_at_iter step_batch_size_schedule
        step_lr_rescale_warmup_samples test_data_path use_arbitrary_attention_mask use_gigatoken use_varlen_dataset
        validation_set_names varlen_mock_dataset_config_json varlen_sbhd_validation vocab_extra_ids vocab_file
        actual_vocab_size extra_vocab_size force_system_message image_tag_type thd_*
    """,
    "the optimizer, the loss and initial values": """
        adam_* embedding_init_* freeze_* init_* lion_* logits_load_* logits_save_* loss_* lr_* muon_* optimizer*
        qk_clip* weight_decay* account_for_loss_in_pipeline_split align_grad_reduce apply_wd_to_qk_layernorm
        attention_dropout bias_dropout_fusion calculate_per_token_loss clip_grad cross_entropy_fusion_impl
        cross_entropy_loss_fusion decoupled_lr decoupled_min_lr defer_embedding_wgrad_compute delay_grad_reduce
        delay_wgrad_compute distrib_optim_fully_reshardable_mem_efficient embedding_min_norm end_weight_decay
        expert_num_distributed_optimizer_instances finalize_model_grads_func grad_scale_func grad_sync_func
        gradient_reduce_div_fusion head_lr_mult hidden_dropout hysteresis initial_loss_scale lazy_mpu_init lr
        min_loss_scale min_lr moe_aux_loss_coeff moe_enable_routing_replay moe_grad_scale_func
        moe_router_aux_loss_fusion moe_router_bias_update_rate moe_router_qb_num_bins moe_router_quantile_balancing_ema
        moe_router_quantile_balancing_estimation_scope moe_router_skip_muon moe_z_loss_coeff mtp_ce_loss_weight
        mtp_detach_heads mtp_enabled mtp_grad_scale_func mtp_hsm mtp_kd_logit_temperature mtp_kd_loss_scale
        mtp_kl_loss_weight mtp_loss_early_backward mtp_loss_scaling_factor mtp_standalone no_weight_decay_cond_type
        num_distributed_optimizer_instances output_layer_init_method override_opt_param_scheduler perform_initialization
        pin_cpu_grads rmsnorm_weight_decay_mult sequence_packing_scheduler sgd_momentum skip_sync_grad_norm_across_mp
        start_weight_decay step_lr_rescale_schedule use_cpu_initialization use_distributed_optimizer
        use_inference_optimized_layers use_layer_wise_distributed_optimizer use_torch_optimizer_for_cpu_offload warmup
        kd_config teacher wgrad_deferral_limit
    """,
    "parallelism, memory and kernels": """
        batch_invariant_* cpu_offloading* cuda_graph_* ddp_* distributed_* fine_grained_* fsdp_* gtp_* kitchen_*
        manual_gc* megatron_fsdp_* moe_hybridep_* moe_paged_stash* nccl_* offload_* overlap_* recompute_* tp_comm_*
        triton_autotune_* DDP_impl _cpu_offloading_context _pg_collection account_for_embedding_in_pipeline_split
        activation_offload_fraction align_param_gather apply_rope_fusion attention_backend attention_cp_layout
        batch_p2p_comm batch_p2p_sync batch_parallel_size bias_activation_fusion bias_gelu_fusion bias_swiglu_fusion
        checkpoint_activations clone_scatter_output_in_embedding context_parallel_size cp_comm_type
        create_all_gather_group create_separate_param_all_gather_groups deallocate_pipeline_outputs
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers delay_offload_until_cuda_graph
        delay_param_gather delta_offload_bytes_across_pp_ranks dense_grouped_gemm deprecated_use_mcore_models
        deterministic_mode disable_jit_fuser disable_parameter_transpose_cache disable_symmetric_registration
        distribute_saved_activations dynamic_context_parallel empty_unused_memory_level enable_autocast
        enable_cuda_graph enable_experimental enable_full_sharding_in_hsdp enable_gloo_process_groups
        encoder_pipeline_model_parallel_size encoder_tensor_model_parallel_size ep_overlap_early_attn_memory_release
        expert_data_parallel_sharding_strategy expert_gtp_weight_remat_size expert_model_parallel_size
        expert_outer_dp_sharding_strategy expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size
        external_cuda_graph external_gpu_device_mapping flash_attention_version fused_residual_rmsnorm
        fused_single_qkv_rope gradient_accumulation_fusion hfsdp_param_gather_overlap
        hierarchical_context_parallel_sizes high_priority_a2a_comm_stream high_priority_stream_groups
        hybrid_context_parallel layer_wise_param_layout local_rank masked_softmax_fusion max_seq_length_per_sample
        max_seqlen_per_dp_cp_rank max_tokens_to_oom memory_efficient_layer_norm microbatch_group_size_per_vp_stage
        min_dynamic_context_parallel_size min_offloaded_tensor_size mla_down_proj_fusion mlp_chunks_for_training
        model_parallel_size moe_deepep_num_sms moe_enable_deepep moe_ep_invariant_combine moe_extended_tp
        moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_grouped_gemm moe_layer_recompute
        moe_megakernel_backend moe_megakernel_backend_config moe_ncclep_zero_copy moe_pad_expert_input_to_capacity
        moe_permute_fusion moe_permute_fusion_into_hybridep moe_router_fusion moe_shared_expert_overlap
        moe_single_grouped_bias moe_single_grouped_weight moe_token_dispatcher_type moe_token_drop_policy
        moe_use_grouped_tensor moe_use_legacy_grouped_gemm moe_virtual_expert_load_balance no_persist_layer_norm
        no_sync_func num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        num_layers_per_virtual_pipeline_stage num_microbatches_with_partial_activation_checkpoints
        num_virtual_stages_per_pipeline_rank offset_sampling_seed_by_dp_rank outer_dp_sharding_strategy
        pad_packed_seq_alignment parallel_output param_sync_func persist_layer_norm pin_cpu_params
        pipeline_model_parallel_comm_backend pipeline_model_parallel_layout pipeline_model_parallel_size
        pipeline_model_parallel_split_rank post_wrap_hooks pre_wrap_hooks rank scatter_embedding_sequence_parallel
        scatter_gather_tensors_in_pipeline sequence_parallel sharp_enabled_group standalone_embedding_stage
        strict_fsdp_dtensor_load suggested_communication_unit_size symmetric_ar_type te_rng_tracker
        tensor_model_parallel_size tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards
        torch_fsdp2_reshard_after_forward transformer_impl transformer_pipeline_model_parallel_size
        use_contiguous_buffers_in_local_ddp use_custom_fsdp use_flash_attn use_fused_mla_kv_rope_quant
        use_fused_mla_q_uproj use_fused_weighted_squared_relu use_gloo_process_groups use_grouped_gemm_for_dense_mlp
        use_grouped_gemm_for_shared_expert use_layer_wise_param_layout use_legacy_models use_mcore_models
        use_megatron_fsdp use_pytorch_profiler use_ring_exchange_p2p use_sharp use_te_activation_func use_te_rng_tracker
        use_torch_fsdp2 use_tp_pp_dp_mapping use_transformer_engine_full_layer_spec use_transformer_engine_op_fuser
        variable_seq_lengths virtual_pipeline_model_parallel_size world_size bias_dropout_add_fusion
        first_pipeline_num_layers last_pipeline_num_layers moe_ncclep_static_shape use_flashinfer_fused_rope
        chunked_optimizer_state_offload disable_grad_buffers_cpu_backup disable_param_buffers_cpu_backup
        fallback_to_eager_attn moe_ncclep_use_symm_mem
    """,
    "precision": """
        bnb_* fp4_* fp8_* accumulate_allreduce_grads_in_fp32 activation_func_fp8_input_store
        apply_query_key_layer_scaling apply_rotary_pos_emb_in_fp32 attention_softmax_in_fp32 autocast_dtype bf16
        cross_entropy_mxfp8_grad disable_bf16_reduced_precision_matmul embedding_weights_in_fp32 exp_avg_dtype
        exp_avg_sq_dtype first_last_layers_bf16 fp16 fp16_lm_cross_entropy fp32_residual_connection fp4 fp8
        grad_reduce_in_bf16 keep_fp8_transpose_cache keep_fp8_transpose_cache_when_using_custom_fsdp keep_mtp_in_bf16
        logit_dtype main_grads_dtype main_params_dtype mla_proj_use_quantization moe_combine_bwd_dtype
        moe_dispatch_fwd_dtype moe_router_dtype moe_router_padding_for_fp8 moe_router_padding_for_quantization
        num_layers_at_end_in_bf16 num_layers_at_start_in_bf16 params_dtype pipeline_dtype quant_recipe
        reuse_grad_buf_for_mxfp8_param_ag te_precision_config_file tp_only_amax_red use_kitchen use_kitchen_attention
        keep_mtp_spec_in_bf16 store_param_remainders use_precision_aware_optimizer
    """,
    "generation and reinforcement learning": """
        cosine_* decision_* fipo_* grpo_* inference_* langrl_* ref_* reward_* rl_* rollout_* teacher_* vllm_*
        cache_mla_latents coordinator_host decode_only_cuda_graphs disable_chunked_prefill disagg_kv_transport_backend
        enable_chunked_prefill flash_decode generation_config host kv_cache_management_mode mlp_chunks_for_prefill
        moe_pad_experts_for_cuda_graph_inference moe_training_matches_inference perform_rl_step
        refit_execution_batch_bytes refit_method static_kv_memory_pointers use_legacy_static_engine
        return_log_probs skip_prompt_log_probs
    """,
    "blocks that another setting turns on, and models other than GPT": """
        bert_* biencoder_* csa_* dino_* dsa_* gdn_* gdp_* ict_* indexer_* mamba_* mhc_* moe_shortcut_* retriever_*
        retro_* wide_residual_* add_position_embedding attention_latent_norm_epsilon block_data_path classes_fraction
        decoder_num_layers decoder_seq_length disable_mamba_mem_eff_path embedding_path evidence_data_path
        experimental_attention_variant_loss_scale_func hash_moe_vocab_size img_h img_w iter_per_epoch
        linear_attention_freq linear_conv_kernel_dim linear_cp_layout linear_cp_mode linear_key_head_dim
        linear_num_key_heads linear_num_value_heads linear_value_head_dim mask_factor mask_prob mask_type
        moe_use_norm_before_up_proj num_channels num_classes onnx_safe openai_gelu output_bert_embeddings
        output_projection_groups output_projection_lora_rank patch_dim query_in_block_prob
        relative_attention_max_distance relative_attention_num_buckets residual_stream_recompute_num_layers rmsnorm_impl
        sample_rate short_seq_prob swin_backbone_type titles_data_path use_fused_mhc use_mamba_mem_eff_path
        use_one_sent_docs vision_backbone_type vision_pretraining vision_pretraining_type num_residual_streams o_groups
        o_lora_rank
    """,
    "towers, which only a config describes": """
        audio_config audio_token_id hf_config hf_config_dict image_end_token_id image_start_token_id image_token_id
        video_end_token_id video_start_token_id video_token_id language_max_sequence_length
        max_vision_cuda_graph_seq_length multimodal_projector_bias patch_size projector_hidden_size return_dict
        spatial_merge_size temporal_patch_size text_config use_hf_vision_model vision_config vision_cuda_graph_*
        vision_dp_when_cp vision_end_token_id vision_recompute_* vision_soft_tokens_per_image vision_start_token_id
        MODEL_CLASS add_decoder add_encoder classifier_dropout deepstack_visual_indexes dist_train hf_model_path
        hf_text_config ignore_index language_world_size media_placeholder_token_id modality_keys pretrained_model_name
        use_dist_train vision_context_parallel_size vision_expert_model_parallel_size vision_expert_tensor_parallel_size
        vision_pipeline_model_parallel_size vision_tensor_model_parallel_size vision_to_llm_dp_ratio vision_token_id
        vision_world_size
    """,
    "ms-swift's own": """
        _teacher_use_disable_adapter _val_dataset_exists adapters add_non_thinking_prefix advantage_estimator
        agent_template aligner_lr apply_dsa_kernel_fusion architectures attn_impl beta bridge_backend cached_dataset
        cached_val_dataset calculate_KL callbacks center_rewards_coefficient columns completion_length_limit_scope
        cp_partition_mode custom_dataset_info custom_register_path delta desirable_weight device_groups device_map
        disable_auto_column_mapping disable_ignore_empty_think download_mode dynamic_sample enable_channel_loss
        enable_dft_loss enable_npu_model_patch enable_thinking engram_tokenizer_map epsilon epsilon_high exist_ok
        experts_impl external_plugins f_divergence_type generation_batch_size gkd_logits_topk global_world_size
        greater_is_better group_by_length gym_env hf_model_type hqq_axis hub hub_token ignore_args_error
        importance_sampling_level interleave_prob is_binary_loss_scale is_multimodal kl_in_reward label_smoothing
        language_model_only lazy_tokenize linear_decoupled_in_proj llm_architectures llm_model_type lmbda
        local_repo_path local_world_size logprobs lora_alpha lora_bias lora_dropout lora_dtype lora_rank
        max_completion_length max_epochs max_memory max_model_len max_new_tokens max_pixels max_resample_times
        max_shard_size max_turns mcore_adapter mcore_model mcore_ref_adapter mcore_ref_model megatron_model_meta
        merge_lora metric_for_best_model mlp_padding_free model model_author model_dir model_info model_kwargs
        model_meta model_name model_revision model_suffix model_type modules_to_save move_model_batches mrl_dims
        mrope_interleaved mtp_decoder_input_detach multi_turn_scheduler new_special_tokens no_initialization norm_bbox
        num_beams num_generations num_generations_eval num_iterations num_microbatches num_train_epochs
        off_policy_sequence_mask_delta output_dir overlong_filter padding_free padding_side preserve_thinking
        problem_type quant_bits quant_method ray_exp_name real_tau reference_free remove_unused_columns
        repetition_max_penalty repetition_n_grams repetition_penalty report_to response_prefix rlhf_type
        router_replay_mode rpo_alpha scale_rewards seq_kd sequence_parallel_size sft_alpha shuffle_buffer_size
        skip_megatron_init sleep_level soft_cache_length soft_max_length split_dataset_ratio steps_per_generation
        stop_words stopping_strategy stream streaming strict structured_outputs_regex swift_version sync_ref_model
        system target_modules target_regex tau_neg tau_pos temperature template template_backend template_meta
        test_convert_dtype test_convert_precision to_hf to_mcore top_entropy_quantile top_k top_logprobs top_p
        torch_dtype trainable_parameters trainable_parameters_regex truncation_strategy tuner_backend tuner_type
        undesirable_weight use_chat_template use_gym_env use_hf use_ray use_rslora use_shared_expert_gate use_swift_lora
        use_vllm vit_attn_impl vit_gradient_checkpointing vit_gradient_checkpointing_kwargs vit_lr
        adapter_load add_version create_checkpoint_symlink enable_cache gradient_checkpointing_kwargs
        initialize_embedding lora_modules microbatch_group_size_per_virtual_pipeline_stage tools_prompt
        per_device_generation_batch_size thread_count
    """,
}
# Harmless only in the saves of one trainer, since elsewhere a name as plain as `gamma` could mean anything. Each list
# is under a setting that the trainer always saves.
HARMLESS_BESIDE = {
    # ms-swift 3 reads this only to choose each layer's kind of attention, which the tensors prove.
    "padding_free": "layer_types",
    # Megatron-LM's scripts that generate text as they train
    "num_tokens_to_generate": """
        incoming_requests_* batch_boundaries coordinator_schedule_output_path drain_between_batches model_provider
        num_tokens_from_file num_tokens_to_generate num_tokens_to_prompt output_every_n_results output_path
        output_request_events prompt_file prompt_file_num_truncate prompts record_throughput suspend_resume_interval
        suspend_timeout termination_id throughput_check_only top_n_logprobs
    """,
    # slime
    "rollout_batch_size": """
        actor_num_* ci_* critic_* debug_* eps_clip* kl_* megatron_deepgemm_* megatron_server_* memory_snapshot_*
        n_samples_per_* opd_* over_sampling_* rm_* router_* sglang_* slime_router_* tb_* tis_* update_weight*
        allgather_cp apply_chat_template apply_chat_template_kwargs balance_by_flops balance_data buffer_filter_path
        colocate compute_advantages_and_returns custom_advantage_function_path custom_config_path
        custom_convert_samples_to_train_data_path custom_eval_rollout_log_function_path custom_generate_function_path
        custom_loss_function_path custom_megatron_before_log_prob_hook_path custom_megatron_before_train_step_hook_path
        custom_pg_loss_reducer_function_path custom_reward_post_process_path custom_rm_path
        custom_rollout_log_function_path custom_tis_function_path custom_update_weight_post_write_path
        custom_delta_pre_push_path disable_rollout_trim_samples dump_details
        dynamic_sampling_filter_path enable_mtp_training enable_weights_backuper entropy_coef
        fetch_trajectory_retry_times gamma get_mismatch_metrics group_rm hf_checkpoint http_proxy input_key
        keep_old_actor label_key lambd mask_offpolicy_in_partial_rollout max_tokens_per_gpu megatron_config_path
        megatron_to_hf_mode memory_recorder metadata_key min_batch_collection_ratio multimodal_keys normalize_advantages
        num_critic_only_steps num_epoch num_gpus_per_node num_rollout num_steps_per_rollout offload
        only_train_params_name_list opsm_delta partial_rollout prefill_num_servers prompt_data qkv_format
        qwen_gdn_backend release_train reset_optimizer_states rewards_normalization skip_eval_before_train
        start_rollout_id tool_key true_on_policy_mode use_critic use_distributed_post use_dynamic_batch_size
        use_dynamic_global_batch_size use_fault_tolerance use_hf_config_for_megatron use_http2 use_kl_loss use_opd
        use_opsm use_rollout_entropy use_rollout_logprobs use_rollout_routing_replay use_routing_replay use_slime_router
        use_stateless_adam use_tensorboard use_tis use_unbiased_kl use_wandb value_clip
    """,
}
