"""Chooses the covering set that `make test` runs. The other tests are marked `slow`, for CI.

Without a GPU nearly all of a test's time goes on compiling, in XLA or in g++, and each case of a
parametrised test compiles anew. So the set has most tests, but one case of each on each back end.
Tests that run on a GPU are never left out.

Each entry of a table is the start of some tests' ids, from the folder `tests`.
"""

# Beside the tests that take `backend`, those whose every case compiles a large program.
ONE_CASE = (
    "api/test_against_jax_nn.py::test_quirk",
    "api/test_mods.py::test_positions_are_global_under_context_parallelism",
    "api/test_override.py::test_derivatives_need_no_switch",
    "backends/",
    "benchmarks/test_benchmarks.py::test_contenders_agree_with_the_reference",
    "context_parallel/test_context.py",
    "cuda/kernels/test_decode_plans.py::test_every_candidate_fits_and_its_config_finds_it_again",
    "cuda/kernels/test_splits.py",
    "cuda/test_cudnn.py::test_our_kernels_take_over_where_it_would_be_wrong",
    "emulator/test_start_order.py",
    "released/test_promises.py::test_stored_call_on_auto_axes_runs",
    "sharding/",
)

# The files in which most emulated tests need kernel variants of their own.
NOT_EMULATED = (
    "backends/test_batch_invariance.py",
    "backends/test_extremes.py",
    "backends/test_float32.py",
    "backends/test_forward_mode.py",
    "backends/test_large_mods.py",
    "backends/test_mask_mods.py",
    "backends/test_precise_gradients.py",
    "backends/test_refined_delta.py",
    "backends/test_residual.py",
    "backends/test_score_mods.py",
    "backends/test_scores.py",
    "backends/test_second_derivatives.py",
    "backends/test_selection.py",
    "backends/test_top_keys.py",
    "backends/test_weights.py",
    "backends/test_wide_heads.py",
)

# Each takes seconds, in every case. A test may also bear the mark `slow` itself.
LONG = (
    "api/test_against_jax_nn.py::test_any_call",
    "api/test_keras.py",
    "backends/test_dense.py::test_batch_axes[emulated",
    "backends/test_dense.py::test_long_odd_length",
    "backends/test_dense.py::test_scale[emulated",
    "backends/test_eight_bits.py::test_an_mxfp8_query_is_widened",
    "backends/test_eight_bits.py::test_fp8_products_with_lengths_and_segments",
    "backends/test_eight_bits.py::test_keys_widened_ahead_give_the_same_bits_however_many_fit",
    "backends/test_eight_bits.py::test_selections_weights_and_top_keys_read_the_cache_as_attention_does",
    "backends/test_eight_bits.py::test_the_fp8_error_does_not_grow_with_the_length",
    "backends/test_large_mods.py::test_more_captures_than_the_kernels_take",
    "backends/test_large_mods.py::test_searchsorted_digitize_ldexp_and_frexp",
    "backends/test_mask_mods.py::test_a_static_offset_with_no_band_and_two_batch_axes",
    "backends/test_mask_mods.py::test_floats_round_as_written_where_only_jax_runs_the_mask",
    "backends/test_masks.py::test_mask_of_empty_full_and_nearly_full_blocks[emulated",
    "backends/test_masks.py::test_mask_true_only_in_the_top_left_quarter",
    "backends/test_masks.py::test_narrow_window_with_more_keys_than_queries",
    "backends/test_masks.py::test_offset_for_each_example[emulated",
    "backends/test_masks.py::test_segment_pair[emulated",
    "backends/test_max_logits.py::test_comes_last_and_has_no_gradient[emulated",
    "backends/test_properties.py",
    "backends/test_score_mods.py::test_a_branch_does_not_copy_its_table_for_each_score",
    "backends/test_score_mods.py::test_a_dot_product_may_be_undefined_where_hidden",
    "backends/test_score_mods.py::test_both_mods_beside_every_other_feature",
    "backends/test_score_mods.py::test_branches_that_only_jax_runs_inside_shard_map",
    "backends/test_score_mods.py::test_deterministic_covers_captures",
    "backends/test_score_mods.py::test_second_derivatives_of_branches",
    "backends/test_score_mods.py::test_tangents_and_second_derivatives",
    "backends/test_second_derivatives.py::test_check_grads_in_every_order",
    "backends/test_second_derivatives.py::test_memory_is_linear_in_length",
    "backends/test_selection.py::test_beside_every_other_feature",
    "backends/test_selection.py::test_deterministic",
    "backends/test_selection.py::test_models",
    "backends/test_serving.py::test_a_short_chunk_over_a_long_prefix[emulated",
    "backends/test_serving.py::test_heads_and_dtypes",
    "backends/test_serving.py::test_hundreds_of_sequences",
    "backends/test_serving.py::test_mods_get_the_sequence_and_its_positions[emulated",
    "backends/test_serving.py::test_only_the_last_round_of_tiles_is_split",
    "backends/test_serving.py::test_rows_that_split_their_keys_on_the_forward_kernel",
    "backends/test_shared_prefixes.py::test_a_latent_cache",
    "backends/test_shared_prefixes.py::test_a_ragged_step_with_a_window_freed_pages_and_mods",
    "backends/test_transformations.py::test_shard_map_sums_the_gradient_of_a_replicated_bias[emu",
    "backends/test_transformations.py::test_vjp_of_vmap[emulated",
    "backends/test_transformations.py::test_vmap_over_each_subset_of_vectors[emulated",
    "backends/test_transformations.py::test_vmap_over_the_other_operands[emulated",
    "benchmarks/test_gradient_errors.py",
    "benchmarks/test_mods.py",
    "benchmarks/test_perplexity.py",
    "benchmarks/test_prefixes.py",
    "context_parallel/test_choosing.py",
    "context_parallel/test_context.py::test_a_bias_and_a_mask_on_two_axes_in_zigzag_order",
    "context_parallel/test_context.py::test_eight_bit_keys_and_max_logits_in_zigzag_order",
    "context_parallel/test_context.py::test_error_does_not_grow_with_the_ring",
    "context_parallel/test_context.py::test_global_arrays_take_the_scratch_of_a_full_shard_map",
    "context_parallel/test_context.py::test_gradient_of_a_vmap",
    "context_parallel/test_context.py::test_lengths_offsets_and_dropout_are_global",
    "context_parallel/test_context.py::test_ring_memory_stays_that_of_a_shard",
    "context_parallel/test_kernels.py::test_a_bias_whose_key_axis_is_whole_on_the_kernels",
    "context_parallel/test_kernels.py::test_a_sharded_sequence_keeps_its_bits_with_batch_invariance",
    "context_parallel/test_kernels.py::test_a_sharded_sequence_on_the_kernels",
    "context_parallel/test_kernels.py::test_sharded_pages_on_the_kernels",
    "context_parallel/test_kernels.py::test_strategy_in_the_emulator",
    "context_parallel/test_programs.py",
    "context_parallel/test_selection.py",
    "context_parallel/test_sharded_sequence.py",
    "cuda/kernels/test_backward_forms.py::test_few_keys_split_the_backward_pass_over_queries",
    "cuda/kernels/test_bias_gradient.py",
    "cuda/kernels/test_compile_gate.py::test_default_plans_fit_shared_memory",
    "cuda/kernels/test_compile_gate.py::test_gate_finds_a_planted_fault",
    "cuda/kernels/test_compile_gate.py::test_kernels_compile_without_lost_performance",
    "cuda/kernels/test_decode_plans.py::test_the_benchmark_of_plans_checks_and_ranks_them",
    "cuda/kernels/test_key_schedule.py::test_gradients_are_right",
    "cuda/kernels/test_params.py::test_the_kernels_read_every_parameter_that_python_gives[sm_80",
    "cuda/kernels/test_small_cards.py",
    "cuda/kernels/test_splits.py::test_more_sequences_than_lanes_and_than_a_pool",
    "cuda/kernels/test_splits.py::test_packing_splits_and_layouts_together",
    "dispatch/test_autotune.py::test_a_selection_is_tuned_on_random_lists",
    "dispatch/test_autotune.py::test_eight_bit_calls_are_tuned_apart_from_others",
    "dispatch/test_autotune.py::test_given_shapes_it_times_work_that_visits_every_block",
    "dispatch/test_autotune.py::test_later_calls_run_the_winners_of_both_passes",
    "dispatch/test_autotune.py::test_progress_shows_only_on_a_terminal",
    "examples/",
    "package/test_docs.py::test_code_runs",
    "released/test_promises.py::test_stored_call_for_several_gpus_runs_on_one",
    "sharding/test_opaque_mods.py",
    "sharding/test_processes.py",
    "sharding/test_serving.py::test_an_eight_bit_pool_is_not_gathered",
    "sharding/test_sharding.py::test_uneven_sharding",
    "trace/test_derivatives.py::test_generated_code",
    "trace/test_machine_code.py",
    "trace/test_random.py::test_masks_and_their_bounds[emulated",
)

# Each takes ten seconds or so without a GPU, and other cases run the same code. CI leaves them out.
COSTLY = (
    *(f"backends/test_selection.py::test_models[xla-{x}" for x in ("moba", "nsa", "deepseek-v3.2")),
    *(
        f"backends/test_selection.py::test_{test}[{backend}-{regime}]"
        for test in ("deterministic", "mods_get_the_keys_own_positions")
        for backend in ("xla", "emulated-sm90", "emulated-sm80")
        for regime in ("tokens", "narrow-tokens")
    ),
    "backends/test_properties.py::test_any_call_matches_the_oracle[emulated-sm80",
    "backends/test_second_features.py",
    "backends/test_higher_derivatives.py",
    *(
        f"backends/test_float32.py::test_{test}[emulated"
        for test in (
            *(
                "features",
                "tangents",
                "score_mods_and_their_captures",
                "top_keys_at_full_precision",
            ),
            "examples_share_their_vectors_but_not_their_lengths",
            "heads_left_out_among_those_that_clear_ahead",
            "full_precision_in_the_other_kernels",
            "rows_of_very_different_sizes",
            "both_passes_agree_at_huge_logits",
        )
    ),
    "backends/test_float32.py::test_tangents_of_any_size[emulated-sm90-highest",
    "backends/test_float32.py::test_tangents_of_any_size[emulated-sm90-tf32-128",
)

# Where CI runs only some slow cases of a test that has many, on the XLA path too.
THINNED = ("backends/", "context_parallel/", "cuda/kernels/test_decode_plans.py", "sharding/")

# In CI, although their file is COSTLY or they have many cases.
SAMPLED = (
    *("api/", "dispatch/", "released/"),
    "backends/test_second_features.py::test_sums_along_a_row_keep_float32s_accuracy[emulated-sm90]",
    "backends/test_second_features.py::test_a_score_mod_and_its_captures[emulated-sm90-temperature]",
    "backends/test_second_features.py::test_under_an_attention_sink[emulated-sm80-grad-of-grad-float16]",
)

# In the set, whatever the rules say.
KEPT = (
    # One emulated case of each feature whose file is in NOT_EMULATED.
    "backends/test_float32.py::test_copies_take_vectors_of_any_one_size[emulated-sm90-tf32]",
    "backends/test_forward_mode.py::test_tangents[emulated-sm90-dense]",
    "backends/test_mask_mods.py::test_masks[emulated-sm90-images]",
    "backends/test_score_mods.py::test_values_and_gradients[emulated-sm90-relative]",
    "backends/test_scores.py::test_everything_at_once",
    "backends/test_second_features.py::test_padding_may_hold_nan[emulated-sm90]",
    "backends/test_selection.py::test_lists_as_they_come[emulated-sm90-blocks]",
    "backends/test_top_keys.py::test_exactly_the_best[emulated-sm90-deepseek]",
    "backends/test_wide_heads.py::test_lengths_bias_cap_sinks_and_a_traced_scale[emulated-sm90]",
    # A third derivative, whose rules have every kind of term.
    "backends/test_higher_derivatives.py::test_on_the_xla_path[rrr]",
    "backends/test_higher_derivatives.py::test_sharded[A]",
    # Cases that share their kernels, and so cost little.
    "backends/test_dense.py::test_logits_that_drift_along_the_keys[emulated",
    "backends/test_masks.py::test_causal_offset[emulated-sm90",
    "backends/test_masks.py::test_causal_segments[emulated-sm90",
    "backends/test_masks.py::test_window_alone[emulated-sm90",
    # A sharded sequence on each kind of mesh, and a sharded cache.
    "context_parallel/test_sharded_sequence.py::test_every_argument_under_each_plan[halo-E]",
    "context_parallel/test_sharded_sequence.py::test_every_argument_under_each_plan[hybrid-A]",
    "context_parallel/test_sharded_sequence.py::test_pages_stay_on_the_devices_that_own_them[False-A",
    # One example and one page of the manual.
    "examples/test_generate.py::test_tokens_equal_those_of_plain_attention_with_no_cache",
    "package/test_docs.py::test_code_runs[README.md]",
)


def slow_tests(items):
    """The collected tests that are not in the covering set."""
    ids = {item.nodeid for item in items}
    cases = {}
    for item in items:
        if item.get_closest_marker("gpu") or _is_in(KEPT, item):
            continue
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        twin = item.nodeid.replace("emulated-sm80", "emulated-sm90")
        is_second_family = twin != item.nodeid and twin in ids
        has_own_variants = _is_in(NOT_EMULATED, item) and "emulated-" in item.name
        if is_second_family or has_own_variants or _is_in(LONG + COSTLY, item):
            yield item
        elif isinstance(backend, str) or _is_in(ONE_CASE, item):
            cases.setdefault((item.nodeid.partition("[")[0], backend), []).append(item)
    for of_one_test in cases.values():
        # These marks are on the cases that are most likely to find a fault.
        chosen = max(of_one_test, key=lambda x: ("quick" in x.keywords, "memcheck" in x.keywords))
        yield from (item for item in of_one_test if item is not chosen)


def exhaustive_tests(items):
    """The slow cases that CI leaves out. A GPU runs those of the emulator on the real kernels.

    The families share the code of scores and masks, so of each file's cases that both have, sm80
    runs every eighth. On sm90 and the XLA path, a test with several slow cases runs every second or
    third. The older NVRTC compiles every 24th call of the gate, and the newest compiles all.
    """
    ids = {item.nodeid for item in items}
    by_file, by_test = {}, {}
    for item in items:
        twin = item.nodeid.replace("emulated-sm80", "emulated-sm90")
        is_slow, is_emulated = item.get_closest_marker("slow"), "emulated-sm90" in item.name
        if _is_in(KEPT + SAMPLED, item):
            continue
        if _is_in(COSTLY, item):
            yield item
        elif is_slow and twin != item.nodeid and twin in ids:
            by_file.setdefault((item.path, 8), []).append(item)
        elif is_slow and (is_emulated or _is_in(THINNED, item)):
            by_test.setdefault((item.nodeid.partition("[")[0], is_emulated), []).append(item)
        elif item.name.startswith("test_default_plan_compiles_cleanly[sm_90a"):
            by_file.setdefault((item.path, 24), []).append(item)
    groups = [(every, cases) for (_, every), cases in by_file.items()]
    for (_, is_emulated), cases in by_test.items():
        groups.append((1 + (len(cases) >= (2 if is_emulated else 4)) + (len(cases) >= 9), cases))
    for every, cases in groups:
        yield from (item for index, item in enumerate(cases) if index % every)


def _is_in(table, item):
    return item.nodeid.removeprefix("tests/").startswith(table)
