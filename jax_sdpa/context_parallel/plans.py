"""Chooses how a sharded call's arrays travel. It reads only shapes, so all processes agree."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_sdpa.context_parallel import halo, positions, trading
from jax_sdpa.core.operands import Operands, Shaped, present
from jax_sdpa.core.passes import Backward, Directed, Forward, Pass
from jax_sdpa.core.problem import Problem, Sizes, result_dtype
from jax_sdpa.core.shards import Shards, Split

# Beyond this many bytes of gathered keys and values on a device, they go round a ring.
MOST_GATHERED = 1 << 30
# For masks that only the device knows. Each chunk is one more pass over the keys' gradients.
_MOST_CHUNKS = 8

Keys = Literal["stay", "whole", "gather", "halo", "ring"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs of neighbours trade heads for tokens, and then the runs bring rows and keys together.

    Attributes:
      traders: The ranks in a run.
      keys: How they meet the rows. "whole" is for keys that need not travel.
      chunks: Into how many a shard's rows are cut and dealt round. With 1 they stay.
      sent: The bytes of inputs and outputs that a device sends in the forward pass.
      held: The bytes of keys and values that a device's kernels read at one time.
    """

    traders: int
    keys: Keys
    chunks: int
    sent: int
    held: int

    def __str__(self) -> str:
        words = {
            "stay": "the keys stay, and partial results are merged",
            "whole": "" if self.traders > 1 else "every device has all keys",
            "gather": "all_gather",
            "halo": "a halo of keys",
            "ring": "ring",
        }[self.keys]
        trade = f"all_to_all among {self.traders} devices" * (self.traders > 1)
        dealt = f", with rows dealt round in {self.chunks} chunks" * (self.chunks > 1)
        return ", then ".join(filter(None, (trade, words))) + dealt


def split_for(problem: Problem, arrays: Pass, row_parts: int, key_parts: int) -> Split | None:
    """What stays split, of a whole call whose rows and keys come in so many shards."""
    operands, sizes = arrays.operands, Sizes.of(arrays.operands)
    if sizes.is_empty or problem.shards:
        return None
    # A rank's blocks of keys must be the whole sequence's.
    own_keys = -(-sizes.keys // key_parts) * (operands.page_table is None)
    is_aligned = own_keys % problem.top_block == 0
    if key_parts > 1 and is_aligned and _merges(problem, arrays):
        partial_results = 2 * _bytes(_out(operands), jnp.float32)
        if problem.top_k:
            rows = math.prod((*sizes.result_batch, sizes.queries, sizes.key_heads))
            partial_results = 8 * rows * problem.top_k * key_parts
        cache = _bytes(operands.key) + _bytes(operands.value)
        if row_parts == 1 or partial_results < cache / key_parts:
            return "keys"
    if row_parts == 1:
        return None
    return "both" if key_parts > 1 and sizes.keys >= row_parts else "rows"


def choose(shards: Shards, problem: Problem, arrays: Pass) -> Plan:
    """The plan for one device's arrays that sends and holds the fewest bytes. A ring comes last."""
    operands, count = arrays.operands, shards.count
    if shards.split == "keys":
        sent = 2 * _bytes(_out(operands), jnp.float32) * (count - 1) // count
        return Plan(1, "stay", 1, sent, _bytes(operands.key) + _bytes(operands.value))
    may_trade = shards.split == "both" and not problem.top_k
    most = math.gcd(operands.query.shape[-2], count) if may_trade else 1
    if shards.strategy:
        return _plan(shards, problem, arrays, most if shards.strategy == "all_to_all" else 1)
    plans = [_plan(shards, problem, arrays, x) for x in range(most, 0, -1) if most % x == 0]
    return min(plans, key=lambda plan: (plan.keys == "ring", plan.sent + plan.held))


def _plan(shards: Shards, problem: Problem, arrays: Pass, traders: int) -> Plan:
    operands, runs = arrays.operands, shards.count // traders
    # The bytes that the trade sends, and those of rows and of keys that a device has after it.
    sent, held = 0.0, {"T": 0, "S": 0}
    for name, x in (*present(operands), ("out", _out(operands))):
        for letter in held:
            if positions.axis_of(letter, operands, name, x):
                _, heads, of_keys = trading.axes_of(operands, name, x)
                copies = trading.key_copies(traders, operands.key.shape[-2]) if of_keys else 1
                size = _bytes(x) * (copies if heads else traders)
                held[letter] += size
                sent += size * (traders - 1) / traders
    if runs == 1:
        return Plan(traders, "whole", 1, int(sent), held["S"])

    rows, keys = (x.shape[-3] * traders for x in operands[:2])
    reach = sum(halo.reach(problem, operands))
    is_free = not shards.strategy and shards.split == "both"
    is_narrow = rows == keys and reach < (runs - 1) * keys
    if is_free and is_narrow and not shards.is_zigzag and not problem.config.batch_invariant:
        beside = held["S"] * reach // keys
        return Plan(traders, "halo", 1, int(sent) + beside, held["S"] + beside)

    is_ring = shards.strategy == "ring" or (is_free and held["S"] * runs > MOST_GATHERED)
    is_ring &= isinstance(arrays, Forward | Backward) and _merges(problem, arrays)
    is_ring &= operands.bias is None and operands.mask is None
    chunks = 1 if shards.strategy else _chunks(shards, problem, operands, runs, rows, is_ring)
    sent += (held["T"] + held["S"] * is_ring) * (chunks - 1) / chunks
    if shards.split == "rows":
        return Plan(traders, "whole", chunks, int(sent), held["S"])
    sent += held["S"] * (runs - 1)
    if is_ring:
        return Plan(traders, "ring", chunks, int(sent), 2 * held["S"])
    return Plan(traders, "gather", chunks, int(sent), runs * held["S"])


def _chunks(
    shards: Shards, problem: Problem, operands: Operands, runs: int, rows: int, is_ring: bool
) -> int:
    """Two mirrored chunks even out a causal mask, and more of them any other."""
    irregular = (operands.query_segments, operands.mask, problem.mask_mod)
    if any(x is not None for x in irregular) and not is_ring and rows > 1:
        return min(_MOST_CHUNKS, 2 * runs, rows // 2 * 2)
    is_even = not positions.has_window(problem) and operands.band is None
    cannot_halve = rows < 2 or (is_ring and (rows % 2 or operands.key.shape[-3] % 2))
    return 1 if is_even or cannot_halve or shards.is_zigzag else 2


def _merges(problem: Problem, arrays: Pass) -> bool:
    """Whether the pass can be put together from passes over parts of the keys."""
    is_higher = isinstance(arrays, Directed)
    return not is_higher and not problem.config.batch_invariant


def _out(operands: Operands) -> Shaped:
    shape = (*operands.query.shape[:-1], operands.value.shape[-1])
    return jax.ShapeDtypeStruct(shape, result_dtype("out", operands.query.dtype))


def _bytes(x: Shaped, dtype: Any = None) -> int:
    return math.prod(x.shape) * jnp.dtype(dtype or x.dtype).itemsize
