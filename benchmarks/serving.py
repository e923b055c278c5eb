"""Times a server's steps over shuffled pages, beside FlashAttention-3 over a cache in one piece.

Every kernel is counted, those that plan and merge too. An FP8 cache has a scale for each head.
We keep the query in bfloat16, and FlashAttention-3 rounds that too.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import rows, run, timing

COLUMNS = ("jax_sdpa", "As [B, T]", "Scaled by token", "MXFP8", "bfloat16 cache", "FA3")
TOLERANCE, FP8_TOLERANCE = 0.01, 0.08


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    page: int
    requests: tuple[tuple[int, int, int], ...]  # how many, their queries, their length
    value_dim: int | None = None  # of a latent cache
    is_fp8: bool = False

    @property
    def counts(self) -> np.ndarray:
        return np.int32([queries for many, queries, _ in self.requests for _ in range(many)])

    @property
    def lengths(self) -> np.ndarray:
        return np.int32([length for many, _, length in self.requests for _ in range(many)])


_DECODES = ((20, 1, 8000), (20, 1, 2500), (20, 1, 300))
STEPS = [
    Step("mixed-step", 32, 8, 128, 16, ((1, 1024, 9216), (1, 700, 700), *_DECODES)),
    Step("ragged-prefill", 32, 8, 128, 16, ((1, 4000, 4000), (2, 1500, 3548), (4, 290, 290))),
    Step("prefill-long-prefix", 32, 8, 128, 64, ((1, 256, 65536),)),
    Step("speculative-16", 64, 8, 128, 16, ((16, 16, 8192),)),
    Step("fp8-cache-b32-8k", 32, 8, 128, 16, ((32, 1, 8192),), is_fp8=True),
    Step(
        "fp8-cache-ragged",
        64,
        8,
        128,
        64,
        ((4, 1, 30000), (28, 1, 4100), (32, 1, 600)),
        is_fp8=True,
    ),
    Step("fp8-cache-prefill", 32, 8, 128, 16, ((1, 2048, 16384),), is_fp8=True),
    Step("mla-16-heads", 16, 1, 576, 64, ((64, 1, 4096),), value_dim=512),
    Step("mla-128-heads", 128, 1, 576, 64, ((64, 1, 4096),), value_dim=512),
]


class Arrays(NamedTuple):
    query: Any
    key_pages: Any
    value_pages: Any
    page_table: Any
    key_value_seq_lengths: Any
    query_starts: Any


def arrays_of(step: Step) -> Arrays:
    pages = -(-step.lengths // step.page)
    table = np.zeros((len(pages), max(pages)), np.int32)
    table[np.arange(max(pages)) < pages[:, None]] = np.random.default_rng(0).permutation(sum(pages))
    pool = (int(sum(pages)), step.page, step.kv_heads, step.head_dim)
    return Arrays(
        rows.normal(0, (int(sum(step.counts)), step.heads, step.head_dim)),
        rows.normal(1, pool),
        None if step.value_dim else rows.normal(2, pool),
        *map(jnp.asarray, (table, step.lengths, np.int32([0, *np.cumsum(step.counts)]))),
    )


def ours(step: Step, arrays: Arrays, **options: Any) -> timing.Call:
    def attend(x: Arrays) -> Any:
        return jax_sdpa.paged_attention(
            **x._asdict(), value_dim=step.value_dim, implementation="cuda", **options
        )

    return rows.compiled_call(attend, arrays)


def in_fp8(arrays: Arrays, axis: tuple[int, ...] = (0, 1, 3), **options: Any) -> Arrays:
    quantize = jax.jit(functools.partial(jax_sdpa.quantize, axis=axis, **options))
    return arrays._replace(
        key_pages=quantize(arrays.key_pages), value_pages=quantize(arrays.value_pages)
    )


def as_batch(step: Step, arrays: Arrays) -> Arrays:
    query = arrays.query.reshape(len(step.counts), -1, *arrays.query.shape[1:])
    return arrays._replace(query=query, query_starts=None)


def _fa3(step: Step, arrays: Arrays) -> timing.Call:
    import fa3_fwd_interface as flash

    @jax.jit
    def unpaged(x: Arrays) -> dict[str, jax.Array]:
        pools = x.key_pages, x.key_pages if step.value_dim else x.value_pages
        key, value = (jax.lax.collapse(pool[x.page_table], 1, 3) for pool in pools)
        found = {"q": x.query, "k_cache": key, "v_cache": value}
        if dim := step.value_dim:
            found = {"q": x.query[..., dim:], "k_cache": key[..., dim:]}
            found |= {"qv": x.query[..., :dim], "v_cache": key[..., :dim]}
        return jax.tree.map(lambda y: y.astype(jnp.float8_e4m3fn), found) if step.is_fp8 else found

    options: dict[str, Any] = {"cache_seqlens": arrays.key_value_seq_lengths, "causal": True}
    if len(set(step.counts)) == 1:
        arrays = as_batch(step, arrays)
    else:
        options |= {"cu_seqlens_q": arrays.query_starts, "max_seqlen_q": int(max(step.counts))}
    return rows.torch_call(flash.flash_attn_with_kvcache, **unpaged(arrays), **options)


def expected_rows(step: Step, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of each kind of request, and their last head's output."""
    query, table = (np.asarray(x) for x in (arrays.query, arrays.page_table))
    key = np.asarray(arrays.key_pages[:, :, -1])
    value = (
        key[..., : step.value_dim] if step.value_dim else np.asarray(arrays.value_pages[:, :, -1])
    )
    chosen, outs = [], []
    for b in np.cumsum([many for many, _, _ in step.requests]) - 1:
        back = np.unique(np.random.default_rng(0).integers(0, step.counts[b], 8))
        chosen.append(sum(step.counts[: b + 1]) - 1 - back)
        cache = (x[table[b]].reshape(-1, x.shape[-1]) for x in (key, value))
        outs.append(rows.exact_rows(query[chosen[-1], -1], *cache, step.lengths[b] - back))
    return np.concatenate(chosen), np.concatenate(outs)


def check(step: Step, who: str, out: Any, expected: tuple[np.ndarray, np.ndarray]) -> None:
    found = rows.on_host(out).reshape(-1, *out.shape[-2:])[expected[0], -1]
    is_rounded = step.is_fp8 and who != "bfloat16 cache"
    rows.error(found, expected[1], FP8_TOLERANCE if is_rounded else TOLERANCE, who)


def prepare(step: Step, *, with_peer: bool) -> dict[str, timing.Call]:
    """Each contender's call, once its result is right."""
    plain = arrays_of(step)
    stored = in_fp8(plain) if step.is_fp8 else plain
    calls = {"jax_sdpa": ours(step, stored)}
    if len(set(step.counts)) == 1:
        calls["As [B, T]"] = ours(step, as_batch(step, stored))
    if step.is_fp8:
        calls["Scaled by token"] = ours(step, in_fp8(plain, (3,)))
        calls["MXFP8"] = ours(
            step, in_fp8(plain, (3,), block_size=32, scale_dtype=jnp.float8_e8m0fnu)
        )
        calls["bfloat16 cache"] = ours(step, plain)
    if with_peer:
        calls["FA3"] = _fa3(step, plain)
    expected = expected_rows(step, plain)
    for who, call in calls.items():
        check(step, who, call(), expected)
    return calls


def main(arguments: Sequence[str]) -> None:
    parser = rows.parser("serving", __doc__)
    parser.add_argument("--fa3", action="store_true", help="time FlashAttention-3 too")
    options = parser.parse_args(arguments)
    chosen = rows.choose(parser, STEPS, options.workloads)
    run.require_gpu()
    prepared = rows.prepare_all(functools.partial(prepare, with_peer=options.fa3), chosen)
    columns = COLUMNS if options.fa3 else COLUMNS[:-1]
    rows.print_head("Microseconds", columns)
    for step, calls in zip(chosen, prepared, strict=True):
        found = timing.time_calls({who: [call] for who, call in calls.items()})
        rows.print_row(
            step.name, columns, {who: f"{x.microseconds:.0f}" for who, x in found.items()}
        )
        if options.kernels:
            rows.print_kernels(found["jax_sdpa"])


if __name__ == "__main__":
    main(sys.argv[1:])
