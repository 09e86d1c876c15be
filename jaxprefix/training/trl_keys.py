"""The keys of TRL 1.20's configs that jaxprefix does not have, sorted by whether they can change a run's result.

A key that a task's own config has is never looked up here.
"""

from typing import Any

__all__ = ["IRRELEVANT", "IRRELEVANT_IN_LOADING", "IRRELEVANT_IN_PEFT", "NEUTRAL"]

_LOGGING = """
    debug disable_tqdm include_num_input_tokens_seen log_completions_hub_repo log_level log_level_replica log_multimodal
    log_on_each_node log_unique_prompts logging_first_step logging_nan_inf_filter logging_strategy
    num_completions_to_print project skip_memory_metrics trackio_bucket_id trackio_space_id trackio_static_space_id
"""
_EVALUATING_AND_SAVING = """
    batch_eval_metrics bf16_full_eval do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps
    eval_delay eval_do_concat_batches eval_on_start eval_packing eval_use_gather_object fp16_full_eval greater_is_better
    include_for_metrics metric_for_best_model num_generations_eval prediction_loss_only
    restore_callback_states_from_checkpoint save_on_each_node save_only_model
"""
_LOADING_DATA = """
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor dataset_num_proc dataset_streaming length_column_name
    pad_to_multiple_of pad_token padding_free remove_unused_columns
"""
_SPEED_AND_MEMORY = """
    accelerator_config activation_checkpointing_kwargs activation_offloading attn_implementation cache_implementation
    ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout
    ds3_gather_for_generation fsdp fsdp_config gradient_checkpointing_kwargs ignore_bias_buffers liger_kernel_config
    local_rank parallelism_config precompute_ref_batch_size precompute_ref_log_probs tf32 torch_compile
    torch_compile_backend torch_compile_mode torch_empty_cache_steps trust_remote_code use_cache use_cpu
    use_liger_kernel
"""
# TRL's importance-sampling correction is for an engine whose probabilities differ from the trained model's.
_SAMPLING_ENGINES = """
    transformers_continuous_batching_config use_transformers_continuous_batching use_transformers_paged use_vllm
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host
    vllm_server_port vllm_server_timeout vllm_tensor_parallel_size
"""
# Each of these only tunes a feature that is refused when it is switched on. No supported model has dropout.
_DETAILS_OF_ABSENT_FEATURES = """
    bnb_4bit_quant_storage bnb_4bit_quant_type disable_dropout discopop_tau entropy_coef_delta entropy_coef_max
    entropy_coef_min entropy_target f_alpha_divergence_coef hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy hub_token max_tool_calling_iterations packing_strategy ref_model_mixup_alpha ref_model_sync_steps
    sapo_temperature_neg sapo_temperature_pos use_bnb_nested_quant vespo_k_neg vespo_k_pos vespo_lambda_neg
    vespo_lambda_pos
"""

IRRELEVANT = frozenset(
    _LOGGING.split()
    + _EVALUATING_AND_SAVING.split()
    + _LOADING_DATA.split()
    + _SPEED_AND_MEMORY.split()
    + _SAMPLING_ENGINES.split()
    + _DETAILS_OF_ABSENT_FEATURES.split()
)
"""Keys that are dropped whatever their value."""

IRRELEVANT_IN_LOADING = frozenset({"attn_implementation", "device_map", "trust_remote_code", "use_cache"})
"""The same, among the entries of `model_init_kwargs`."""

IRRELEVANT_IN_PEFT = frozenset(
    {"auto_mapping", "base_model_name_or_path", "peft_version", "revision", "runtime_config"}
)
"""The same, among the fields of PEFT's `LoraConfig`."""

NEUTRAL: dict[str, tuple[Any, ...]] = {
    # The trainer.
    "auto_find_batch_size": (False,),
    "average_tokens_across_devices": (True,),
    "data_seed": (None,),
    "dataloader_drop_last": (False,),
    "deepspeed": (None,),
    "env": (None,),
    "fp16": (False,),
    "ignore_data_skip": (False,),
    "label_names": (None,),
    "label_smoothing_factor": (0,),
    "load_best_model_at_end": (False,),
    "neftune_noise_alpha": (None,),
    "optim": ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_apex_fused", "paged_adamw_32bit"),
    "optim_args": (None,),
    "optim_target_modules": (None,),
    "push_to_hub": (False,),
    "resume_from_checkpoint": (None, False, True),
    "train_sampling_strategy": ("random", "sequential"),
    # The model. Trained weights are held in float32 whatever `dtype` says.
    "cast_lm_head_to_fp32": (False,),
    "dtype": ("float32", "bfloat16", "auto", None),
    "load_in_4bit": (False,),
    "load_in_8bit": (False,),
    "lora_dropout": (0,),
    "lora_modules_to_save": (None,),
    "lora_target_parameters": (None,),
    "lora_task_type": ("CAUSAL_LM", None),
    "use_dora": (False,),
    # SFT and DPO.
    "dataset_kwargs": (None,),
    "dataset_text_field": ("text",),
    "f_divergence_type": ("reverse_kl",),
    "ld_alpha": (None,),
    "loss_type": ("nll", "chunked_nll"),
    "loss_weights": (None, [1]),
    "packing": (False,),
    "truncation_mode": ("keep_start",),
    "use_weighting": (False,),
    # The tasks that sample.
    "delta": (None,),
    "entropy_coef": (0,),
    "generation_kwargs": (None,),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "off_policy_mask_threshold": (None,),
    "repetition_penalty": (1,),
    "sync_ref_model": (False,),
    "top_entropy_quantile": (1,),
    "use_adaptive_entropy": (False,),
    "vllm_structured_outputs_regex": (None,),
}
"""Keys that are dropped at these values, at which TRL does what jaxprefix does, and are refused at any other."""
