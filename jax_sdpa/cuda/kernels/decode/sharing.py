"""Which calls look for shared prefixes, and the scratch and parameters of that (prefix/plan.h)."""

import itertools
import math

import numpy as np

from jax_sdpa.core.operands import present
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.common import splits
from jax_sdpa.cuda.kernels.job import FEW_QUERIES, Job
from jax_sdpa.cuda.kernels.params import Struct, Value, divisor
from jax_sdpa.cuda.kernels.shared_memory import Type
from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up

# As in prefix/plan.h.
MOST_SEQUENCES, MOST_PARTS = 2048, 176
NUMBER_TABLE = Type("NumberTable", 16 * MOST_SEQUENCES, 8, "prefix/first_look.h")
SEARCH_BYTES = 85 << 10  # of shared memory

_LEAST_DEPTH = 256  # keys
# What a multiprocessor reads from L2 in the time that finding and merging shared prefixes takes.
_LEAST_SAVED_BYTES = 1 << 20
# Every token has scratch for one stretch, and for two more inside it up to this size.
_NESTED_BYTES = 32 << 20
MOST_ROWS = 64  # of a sequence, for each key head: more fill tiles of their own
# Only these may differ from one sequence to the next.
_OWN_OPERANDS = ("query", "page_table", "key_lengths", "band", "sinks", "batch_ids", "query_origin")
_BY_ROW = ("bias", "mask", "query_segments", "dropout_seeds", "selection")


def may_pay(job: Job) -> bool:
    """Whether the sequences that the decode kernel takes could gain from sharing their pages."""
    sizes, config = job.sizes, job.problem.config
    if not job.page_size or config.batch_invariant or config.num_splits:
        return False
    if len(sizes.batch) != 1 or not 1 < sizes.batch[0] <= MOST_SEQUENCES:
        return False
    if not sizes.is_ragged and (
        sizes.queries > FEW_QUERIES or sizes.queries * sizes.group > MOST_ROWS
    ):
        return False
    for name, x in present(job.operands._replace(residual_out=None)):
        if name in _BY_ROW or (x.shape[0] > 1 and name not in _OWN_OPERANDS):
            return False
    return job.keys_seen() >= 2 * _least_depth(job)


def _least_saved(job: Job) -> int:
    """How many fewer keys must be read."""
    sizes = job.sizes
    columns = sizes.head_dim + sizes.value_dim * (not job.is_latent)
    key_bytes = sizes.key_heads * columns * job.operands.key.dtype.itemsize
    return max(_LEAST_SAVED_BYTES * job.multiprocessors // key_bytes, 1)


def _least_depth(job: Job) -> int:
    """A shorter prefix would not pay even if all sequences shared it."""
    return max(_least_saved(job) // (job.sizes.batch[0] - 1), _LEAST_DEPTH)


def _token_rows(job: Job) -> int:
    """Where positions matter, a thread's two rows must be of one token (prefix/tile.h)."""
    problem = job.problem
    has_window = problem.window_left is not None or job.operands.band is not None
    return round_up(job.sizes.group, 2 if has_window or job.has_mods else 1)


def first_look(job: Job, most_queries: int) -> dict[str, Value]:
    """The parameters of prefix/first_look.h."""
    keys, left = job.sizes.keys, job.problem.window_left
    return {
        "most_queries": most_queries,  # of a sequence that takes part
        "window": keys if left is None else max(min(left, keys), 0),
        "least_depth": divisor(_least_depth(job)),
    }


def add_scratch(builder: Builder, most_queries: int, block_q: int, piece: int) -> dict[str, Value]:
    """Gives the parameters that the kernel that reads the prefixes and the decode kernel share.

    The first has tiles of `block_q` rows, whose keys must start at a multiple of `piece`.
    """
    job, sizes = builder.job, builder.job.sizes
    (sequences,), token_rows = sizes.batch, _token_rows(job)
    tokens = min(sequences * most_queries, math.prod(sizes.result_batch) * sizes.queries)
    slots = max(job.multiprocessors / sizes.key_heads, 1.0)
    nested = min(
        2 * tokens * token_rows, _NESTED_BYTES // (sizes.key_heads * splits.partial_row(job).size)
    )
    # A stretch has two sequences at least, and its rows are rounded up to a strip.
    rows = round_up(tokens * token_rows + nested + 8 * sequences + math.ceil(slots) * block_q, 16)
    words = {
        "cuts": round_up(2 * sequences, 4),
        "entries": 8 * rows // 16,
        "tokens": 2 * ceil_div(rows, token_rows),
        "part_rows": MOST_PARTS * sequences,
    }
    *starts, end = itertools.accumulate(words.values(), initial=4 + 4 * sequences)
    layout = {
        **dict(zip(words, map(np.uint32, starts), strict=True)),
        "most_rows": rows,  # of all parts, for each key head
        **first_look(job, most_queries),
        "granule": divisor(math.lcm(16, piece)),  # stretches end at multiples of it
        "token_rows": divisor(token_rows),
        "key_heads": divisor(sizes.key_heads),
        "least_saved": np.uint32(_least_saved(job) // 2),  # once the search is paid for
        "slots": slots,  # entries that run at once
    }
    shape = (sizes.key_heads * rows, splits.partial_row(job).size)
    builder.scratch("prefix_parts", shape, np.uint8, "rc")
    return {
        "prefix_plan": builder.scratch("prefix_plan", (end,), np.int32, "c"),
        "prefix_layout": Struct("PrefixLayout", layout),
    }
