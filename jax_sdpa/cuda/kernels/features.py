"""The features (core/features.py) that the shared parts of the kernels implement.

An entry lists the groups whose parts its kernel is built from, and whatever else it takes. A new
feature joins a group only when all of that group's kernels have it.
"""

HALF = frozenset({"bfloat16", "float16"})
# sm80/tiles.h multiplies floats at either precision.
FLOAT32 = frozenset({"float32", "full_precision"})
# The Config's fields that choose among tilings, and what `Batch` and the operands' strides absorb.
BASIC = frozenset(
    {
        *("block_q", "block_kv", "pack_gqa", "num_splits", "deterministic"),
        *("mapped_axes", "residual_layout", "residual_out", "residual_start"),
    }
)
# common/visibility.h
BANDS = frozenset(
    {
        *("window", "band", "query_offset", "query_lengths", "key_lengths"),
        *("query_segments", "key_segments"),
    }
)
# common/scores.h and common/epilogue.h
PLAIN_SCORES = frozenset({"scale", "soft_cap", "sinks"})
MODS = frozenset(
    {
        *("score_mod", "mask_mod", "float_captures", "word_captures", "bool_captures"),
        *("capture_bounds", "batch_ids", "head_ids", "query_origin", "key_origin"),
    }
)
# All that happens to a score or hides it, in any pass.
SCORES = (
    BANDS
    | PLAIN_SCORES
    | MODS
    | {"bias", "mask", "dropout_rate", "dropout_seeds", "precise_gradients"}
)
# Keys and values that are narrower than the matmuls take them.
EIGHT_BITS = frozenset(
    {"eight_bit_keys", "sixteen_bit_cache", "query_scale", "key_scale", "value_scale"}
)
# common/key_source.h and common/missing_pages.h
PAGES = frozenset({"page_table", "value_columns"})

FORWARD = BASIC | SCORES | EIGHT_BITS | PAGES | {"block_scales", "max_logits"}
# What needs each row's keys to go through one CTA in order, or the list of common/work_list.h.
WHOLE_TILES = frozenset({"batch_invariant", "query_starts"})
DERIVATIVE = BASIC | SCORES | {"value_columns"}
BACKWARD = DERIVATIVE | {"residual_cotangent", "bias_gradient", "capture_gradient"}
