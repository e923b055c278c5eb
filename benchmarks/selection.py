"""Times attention over selected keys, beside our dense call and the kernels of the models' authors.

The queries are the last positions. Picks are uniformly random among the visible blocks, and
unsorted. A causal list of blocks holds the first and the query's own. All our work on the lists is
counted. The peers get theirs in the form that they need, and that is not.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import rows, run, timing

TOLERANCE = 0.01


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    picks: int
    block: int = 1
    query_block: int = 1
    value_dim: int | None = None  # of latent keys
    causal: bool = True

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd", "train") if self.queries > 1 else ("fwd",)


WORKLOADS = [
    Workload("tokens-128-heads", 1, 4096, 32768, 128, 1, 576, 2048, value_dim=512),
    Workload("tokens-64-heads", 1, 4096, 32768, 64, 1, 576, 2048, value_dim=512),
    Workload("tokens-16-heads", 1, 4096, 32768, 16, 1, 576, 2048, value_dim=512),
    Workload("tokens-decode", 32, 1, 32768, 128, 1, 576, 2048, value_dim=512),
    Workload("blocks-by-group", 1, 32768, 32768, 64, 4, 128, 16, 64),
    Workload("blocks-by-head", 1, 65536, 65536, 8, 8, 128, 8, 128),
    Workload("video-tiles", 1, 32768, 32768, 12, 12, 128, 32, 128, 128, causal=False),
]


class Arrays(NamedTuple):
    query: Any
    key: Any
    value: Any
    d_out: Any
    indices: Any


def lists_of(w: Workload) -> np.ndarray:
    """A list for each key head."""
    rng, count = np.random.default_rng(0), w.queries // w.query_block
    own = (w.keys - w.queries + np.arange(count) * w.query_block) // w.block
    has_fixed = w.causal and w.block > 1
    first, ends = int(has_fixed), own + (not has_fixed) if w.causal else 0 * own + w.keys // w.block
    indices = np.full((w.batch, count, w.kv_heads, w.picks), -1, np.int32)
    for entry, row, group in np.ndindex(indices.shape[:3]):
        free = max(ends[row] - first, 0)
        picks = first + rng.choice(free, min(w.picks - 2 * first, free), replace=False)
        picks = np.concatenate([picks, np.unique([0, own[row]])]) if has_fixed else picks
        indices[entry, row, group, : len(picks)] = picks
    return rng.permuted(indices, axis=-1)


def arrays_of(w: Workload) -> Arrays:
    keys = (w.batch, w.keys, w.kv_heads, w.head_dim)
    return Arrays(
        rows.normal(0, (w.batch, w.queries, w.heads, w.head_dim)),
        rows.normal(1, keys),
        None if w.value_dim else rows.normal(2, keys),
        rows.normal(3, (w.batch, w.queries, w.heads, w.value_dim or w.head_dim)),
        jnp.asarray(lists_of(w)),
    )


def attend(w: Workload, x: Arrays, is_dense: bool = False, **options: Any) -> Any:
    return jax_sdpa.attention(
        *x[:3],
        is_causal=w.causal,
        query_offset=w.keys - w.queries,
        value_dim=w.value_dim,
        selection=None if is_dense else jax_sdpa.Selection(x.indices, w.block, w.query_block),
        implementation="cuda",
        **options,
    )


def ours(w: Workload, train: bool, x: Arrays, is_dense: bool = False) -> tuple[jax.Array, ...]:
    """The output and, in training, the gradients."""
    if not train:
        return (attend(w, x, is_dense),)
    out, pull_back = jax.vjp(lambda *y: attend(w, Arrays(*y, *x[3:]), is_dense), *x[:3])
    return out, *pull_back(x.d_out)


def _flash_mla(w: Workload, x: Arrays) -> timing.Call:
    """It takes one sequence, and at least 64 heads."""
    from sgl_kernel.flash_mla import flash_mla_sparse_fwd

    query = jnp.pad(x.query, [(0, 0), (0, 0), (0, -w.heads % 64), (0, 0)])
    indices = x.indices + jnp.arange(w.batch).reshape(-1, 1, 1, 1) * w.keys
    flat = (jax.lax.collapse(y, 0, 2) for y in (query, x.key, indices))

    def attend(*arrays: Any) -> tuple[Any]:
        out = flash_mla_sparse_fwd(*arrays, w.head_dim**-0.5, w.value_dim)[0]
        return (out.view(w.batch, w.queries, -1, w.value_dim)[:, :, : w.heads],)

    return rows.torch_call(attend, *flat)


def _with_gradients(attend: Callable[..., Any], train: bool) -> Callable[..., Any]:
    import torch

    def run_pass(query: Any, key: Any, value: Any, d_out: Any, *rest: Any) -> tuple[Any, ...]:
        primals = [x.detach().requires_grad_(train) for x in (query, key, value)]
        out = attend(*primals, *rest)
        return out.detach(), *(torch.autograd.grad(out, primals, d_out) if train else ())

    return run_pass


def _fla(w: Workload, train: bool, x: Arrays) -> timing.Call:
    from fla.ops.nsa.parallel import ParallelNSAFunction

    def attend(*arrays: Any) -> Any:
        return ParallelNSAFunction.apply(*arrays, w.picks, w.block, w.head_dim**-0.5, None)

    in_order = jnp.sort(jnp.where(x.indices < 0, w.keys // w.block, x.indices))
    return rows.torch_call(_with_gradients(attend, train), *x[:4], in_order)


def _fast_video(w: Workload, train: bool, x: Arrays) -> timing.Call:
    """It takes heads first, and tiles of 64."""
    from fastvideo_kernel.block_sparse_attn import block_sparse_attn_sm90

    halves = x.indices[..., None] * (w.block // 64) + jnp.arange(w.block // 64)
    lists = jnp.sort(jax.lax.collapse(halves, 3)).repeat(w.query_block // 64, 1).swapaxes(1, 2)
    counts, sizes = jnp.full(lists.shape[:-1], lists.shape[-1]), jnp.full(w.keys // 64, 64)
    lists = jnp.pad(lists, [(0, 0)] * 3 + [(0, w.keys // 64 - lists.shape[-1])])
    run_pass = _with_gradients(lambda *arrays: block_sparse_attn_sm90(*arrays)[0], train)
    call = rows.torch_call(run_pass, *(y.swapaxes(1, 2) for y in x[:4]), lists, counts, sizes)
    return lambda: tuple(y.transpose(1, 2) for y in call())


def _flex(w: Workload, train: bool, x: Arrays) -> timing.Call:
    """It takes heads first, and a list with room for every block."""
    import torch
    from torch.nn.attention import flex_attention as flex

    lists = jnp.sort(x.indices).swapaxes(1, 2)
    counts = torch.full(lists.shape[:-1], w.picks, dtype=torch.int32, device="cuda")
    padded = jnp.pad(lists, [(0, 0)] * 3 + [(0, w.keys // w.block - w.picks)])
    full = torch.from_dlpack(jax.block_until_ready(padded))
    blocks = flex.BlockMask.from_kv_blocks(0 * counts, 0 * full, counts, full, w.block)
    attend = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
    run_pass = _with_gradients(functools.partial(attend, block_mask=blocks), train)
    call = rows.torch_call(run_pass, *(y.swapaxes(1, 2) for y in x[:4]))
    return lambda: tuple(y.transpose(1, 2) for y in call())


def peers(w: Workload, train: bool, x: Arrays) -> dict[str, timing.Call]:
    if w.value_dim:
        return {} if train else {"FlashMLA": _flash_mla(w, x)}
    if w.query_block > 1:
        return {"FastVideo": _fast_video(w, train, x), "Flex": _flex(w, train, x)}
    return {"FLA": _fla(w, train, x)} if w.heads // w.kv_heads >= 16 else {}


def checked_rows(w: Workload) -> np.ndarray:
    return np.unique(np.random.default_rng(0).integers(0, w.queries, 16))


def expected(w: Workload, x: Arrays) -> list[np.ndarray]:
    """The output and dQ of some rows of the last head of the last batch entry."""
    chosen = checked_rows(w)
    query, d_out = (np.float64(rows.on_host(y[-1, chosen, -1])) for y in (x.query, x.d_out))
    key = np.float64(rows.on_host(x.key[-1, :, -1]))
    value = key[:, : w.value_dim] if w.value_dim else np.float64(rows.on_host(x.value[-1, :, -1]))
    lists, positions = np.asarray(x.indices[-1, chosen // w.query_block, -1]), np.arange(w.keys)
    visible = np.stack([np.isin(positions // w.block, own) for own in lists])
    visible &= (positions <= chosen[:, None] + w.keys - w.queries) | (not w.causal)
    weights = np.exp(query @ key.T / w.head_dim**0.5) * visible
    weights /= weights.sum(1, keepdims=True)
    out = weights @ value
    d_scores = weights * (d_out @ value.T - (d_out * out).sum(1, keepdims=True))
    return [out, d_scores @ key / w.head_dim**0.5]


def check(w: Workload, who: str, results: Sequence[Any], wanted: Sequence[np.ndarray]) -> None:
    for result, exact in zip(results, wanted, strict=False):
        rows.error(rows.on_host(result[-1, checked_rows(w), -1]), exact, TOLERANCE, who)


def prepare(w: Workload, with_peers: bool) -> dict[str, dict[str, timing.Call]]:
    """By pass, each contender's call, once its result is right."""
    x, found = arrays_of(w), {}
    wanted = expected(w, x)
    for name in w.passes:
        attend = functools.partial(ours, w, name == "train")
        calls = {"jax_sdpa": rows.compiled_call(attend, x)}
        calls |= peers(w, name == "train", x) if with_peers else {}
        for who, call in calls.items():
            check(w, who, call(), wanted)
        if w.block > 1:
            calls["Dense"] = rows.compiled_call(functools.partial(attend, is_dense=True), x)
        found[name] = calls
    return found


def main(arguments: Sequence[str]) -> None:
    parser = rows.parser("selection", __doc__)
    parser.add_argument("--peers", action="store_true", help="time the peers too")
    parser.add_argument("--keys", type=int, default=1, metavar="N", help="take N times the keys")
    options = parser.parse_args(arguments)
    chosen = rows.choose(parser, WORKLOADS, options.workloads)
    chosen = [dataclasses.replace(w, keys=w.keys * options.keys) for w in chosen]
    run.require_gpu()
    prepared = rows.prepare_all(functools.partial(prepare, with_peers=options.peers), chosen)
    columns = ("jax_sdpa", "Dense", *("FlashMLA", "FLA", "FastVideo", "Flex") * options.peers)
    rows.print_head("Microseconds, forward / train", columns)
    for w, passes in zip(chosen, prepared, strict=True):
        found = [
            timing.time_calls({who: [x] for who, x in calls.items()}) for calls in passes.values()
        ]
        cells = {
            who: " / ".join(f"{x[who].microseconds:.0f}" for x in found if who in x)
            for who in found[0]
        }
        rows.print_row(w.name, columns, cells)
        for times in found * options.kernels:
            rows.print_kernels(times["jax_sdpa"])


if __name__ == "__main__":
    main(sys.argv[1:])
