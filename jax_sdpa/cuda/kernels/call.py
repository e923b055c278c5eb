"""What every kernel learns of a call: its constants, and the struct `Call` (common/call.h)."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from jax_sdpa.core import dropout
from jax_sdpa.core.operands import SPECS, Operands, Results, present
from jax_sdpa.cuda.kernels import mods
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import COMPILED_OUT, Struct, Tensor, Value, camel_case, divisor

MAX_BATCH_AXES = 4  # of a Tensor (common/tensor.h)
ELEMENT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "float"}
_STORED_TYPES = {**ELEMENT_TYPES, "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "i8"}

# How many tokens, and queries and keys, common/summarize.cu sums up in one record.
SEGMENT_CELL = 32
MASK_CELL = 64
# What is derived from an operand before the main kernels run, and from which.
_DERIVED = {
    "query_summary": "query_segments",
    "key_summary": "key_segments",
    "mask_summary": "mask",
    "mask_bits": "mask",
    "row_starts": "query_starts",
    "work_list": "query_starts",
    **dict.fromkeys(("lists", "buckets", "entries", "starts"), "selection"),
    **dict.fromkeys(("head_ranges", "has_redo"), "head_ranges"),
}

_LOG2_E = np.float32(math.log2(math.e))
_NO_BOUND = 1 << 40  # past any position, whatever int32 offset is added

Constants = Mapping[str, bool | int | str]


def batch_axes(job: Job) -> int:
    if len(job.sizes.batch) <= 1 or job.sizes.is_ragged:  # then mapped axes go one by one
        return 1
    return MAX_BATCH_AXES - (job.operands.page_table is not None)  # pages take the last


def scales_first(job: Job) -> bool:
    """Only a known positive scale commutes with a row's maximum."""
    return job.problem.scale is None or not 1e-20 < job.problem.scale < 1e20


def _features(job: Job, heeded: Collection[str] | None) -> dict[str, bool]:
    """Whether the call has each feature that kernels are compiled apart for."""
    problem = job.problem
    arrays = {*(name for name, _ in present(job.operands)), *problem.results}
    features = {
        **{name: name in arrays for name, spec in SPECS.items() if spec.specializes},
        "soft_cap": problem.soft_cap is not None,
        "scale_first": scales_first(job),
        # Laid out alike, the two take one address calculation, which short tiles notice.
        "error_like_residual": problem.residual_start is None
        and problem.residual_error_layout in (None, problem.residual_layout),
        "sums_rounded_weights": job.sums_rounded_weights,
        "batch_invariant": problem.config.batch_invariant,
        "score_mod": problem.score_mod is not None,
        "mask_mod": problem.mask_mod is not None,
        "huge_logits": problem.score_mod is not None or job.operands.bias is not None,
        **dict(zip(("token_key_scale", "token_value_scale"), job.token_scales, strict=True)),
        "long_segments": job.has_long_segments,
        "head_ranges": job.has_scaled_copies or job.redoes_heads,
    }
    return {name: on and (heeded is None or name in heeded) for name, on in features.items()}


def constants(job: Job, heeded: Collection[str] | None, reads_vectors: bool) -> Constants:
    operands, features = job.operands, _features(job, heeded)
    vectors: Constants = {
        "QElement": _STORED_TYPES[operands.query.dtype.name],
        "KVElement": _STORED_TYPES[operands.key.dtype.name],
        "OutElement": ELEMENT_TYPES[job.dtype.name],
        "MatmulElement": ELEMENT_TYPES[(job.copies or job).dtype.name],
        "kFloatParts": job.float_parts,
        "kFullPrecision": job.problem.full_precision,
        "kHeadDim": job.sizes.head_dim,
        "kValueDim": job.sizes.value_dim,
    }
    if not reads_vectors:
        vectors = {name: "bf16" if isinstance(x, str) else 0 for name, x in vectors.items()}
    return {
        **vectors,
        "BiasElement": ELEMENT_TYPES[operands.bias.dtype.name] if features["bias"] else "float",
        "kBatchAxes": batch_axes(job),
        "kSegmentCell": SEGMENT_CELL,
        "kMaskCell": MASK_CELL,
        **_list_constants(job, features["selection"]),
        **_scale_constants(job, features),
        **{f"k{camel_case(name)}": on for name, on in features.items()},
        **mods.constants(job.problem, features["score_mod"], features["mask_mod"]),
    }


def _list_constants(job: Job, has_selection: bool) -> Constants:
    """Those of common/selection.h."""
    names, problem = ("kSelectionBlock", "kSelectionRows", "kListHeads"), job.problem
    if not has_selection:
        return dict.fromkeys(names, 1)
    heads = job.sizes.heads // job.operands.selection.shape[-2]
    return dict(zip(names, (problem.selection_block, problem.selection_rows, heads), strict=True))


def _scale_constants(job: Job, features: Mapping[str, bool]) -> Constants:
    """Those of common/scales.h."""
    found: dict[str, bool | int] = {}
    for name, columns in zip(("key_scale", "value_scale"), job.scale_columns, strict=True):
        is_exponent = features[name] and getattr(job.operands, name).dtype.itemsize == 1
        found[f"k{camel_case(name)}Columns"] = columns * features[name]
        found[f"k{camel_case(name)}IsExponent"] = is_exponent
    return found


def struct(
    job: Job, heeded: Collection[str] | None, tensor: Callable[[str], Tensor], mask_bits: str
) -> Struct:
    """`tensor` gives a buffer's record, and `mask_bits` names the buffer of that member."""
    problem, sizes, features = job.problem, job.sizes, _features(job, heeded)
    names = [x for x in Operands._fields if not SPECS[x].layout and x != "key_head_selection"]
    members: dict[str, Value] = {
        name: tensor(mask_bits if name == "mask_bits" else name)
        if features.get(_DERIVED.get(name, name), True)
        else COMPILED_OUT
        for name in (*names, *Results._fields, *_DERIVED)
    }

    def bound(reach: int | None, sign: int) -> np.int64:
        diagonal = sign * _NO_BOUND if reach is None else problem.query_offset + sign * reach
        return np.int64(max(-_NO_BOUND, min(diagonal, _NO_BOUND)))

    return Struct(
        "Call",
        {
            **members,
            "batch_size": math.prod(sizes.batch),
            **{x: getattr(sizes, x) for x in ("queries", "keys", "heads", "key_heads", "group")},
            "page_size": divisor(job.operands.key.shape[-3]),
            # Query i sees key j when band_low <= j - i - query_offset <= band_high.
            "band_low": bound(problem.window_left, -1),
            "band_high": bound(problem.window_right, 1),
            "fixed_scale": float(problem.scale or 0),
            "soft_cap": float(problem.soft_cap or 0),
            # Scores::unit_of times log2(e). As a parameter it takes no register in a main loop.
            "scale_log2": np.float32(np.clip(problem.soft_cap or problem.scale or 0, 0, 1e38))
            * _LOG2_E,
            "dropout_gain": 1 / (1 - problem.dropout_rate),
            "dropout_threshold": np.uint32(dropout.threshold(problem.dropout_rate)),
        },
    )
