"""Times each rank's compute in context-parallel causal attention, one rank at a time on one GPU.

Transfers are left out: a rank meets its own shard in place of the others'. Everything else that a
rank runs is timed, merges and reordering included. From these times it projects to real meshes.
"""

import argparse
import dataclasses
import functools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import report, tables, timing
from jax_sdpa.api.arguments import to_operands
from jax_sdpa.api.context_parallel import STRATEGIES
from jax_sdpa.api.validation import check_call
from jax_sdpa.context_parallel.sequence import Ranks

PASSES = ("fwd", "train")
# What one GPU is assumed to send in a second: within a host on NVLink, and between hosts.
NVLINK_BYTES = 300e9
NETWORK_BYTES = 40e9
GPUS_PER_HOST = 8
HOSTS = 8
DOCS = pathlib.Path(__file__).parent.parent / "docs"

# Runs once, or as many times in a row as it is told, and then waits for the device.
Call = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: int = 131072
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    def arrays(self, ranks: int) -> list[jax.ShapeDtypeStruct]:
        """One rank's queries, keys, values and output cotangent."""
        counts = (self.heads, self.kv_heads, self.kv_heads, self.heads)
        shapes = [(1, self.tokens // ranks, heads, self.head_dim) for heads in counts]
        return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


@dataclasses.dataclass(frozen=True)
class LoneRank(Ranks):
    """A rank with no peers. Barriers keep XLA from seeing that what arrives is what was sent."""

    rank: Any = dataclasses.field(default=0, compare=False)

    def index(self) -> jax.Array:
        return self.rank

    def shift(self, x: jax.Array, steps: int) -> jax.Array:
        return jax.lax.optimization_barrier(x)

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.concatenate([x] * self.count, axis))

    def trade(self, x: jax.Array, split: int, join: int) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.concatenate(jnp.split(x, self.count, split), join))


def unsharded(rank: jax.Array, *arrays: jax.Array, implementation: str) -> jax.Array:
    return jax_sdpa.attention(*arrays, is_causal=True, implementation=implementation)


def one_rank(
    strategy: str, ranks: int, rank: jax.Array, *arrays: jax.Array, implementation: str
) -> jax.Array:
    problem, arguments = check_call(*arrays, is_causal=True, implementation=implementation)
    # With all_to_all, every rank has the same work in contiguous order.
    lone = LoneRank("context", ranks, strategy != "all_to_all", rank)
    return STRATEGIES[strategy](lone, problem, to_operands(problem, arguments))[0]


def run_pass(attend: Callable[..., jax.Array], name: str, rank: jax.Array, *arrays: jax.Array):
    *operands, d_out = arrays
    if name == "fwd":
        return attend(rank, *operands)
    out, pull_back = jax.vjp(functools.partial(attend, rank), *operands)
    return out, pull_back(d_out)


def prepare(
    shape: Shape, meshes: Sequence[tuple[str, int]], every_rank: bool, implementation: str = "cuda"
) -> dict[tuple[str, str, int, int], Call]:
    """A call for each pass, strategy, number of ranks and rank. The unsharded call has one rank."""

    @functools.cache
    def inputs(ranks: int) -> list[jax.Array]:
        keys = jax.random.split(jax.random.key(0), 4)
        return [
            jax.random.normal(k, x.shape, x.dtype)
            for k, x in zip(keys, shape.arrays(ranks), strict=True)
        ]

    def call(compiled: Any, ranks: int, rank: int, repeats: int = 1) -> None:
        arguments = jnp.int32(rank), *inputs(ranks)
        for _ in range(repeats):
            results = compiled(*arguments)
        jax.block_until_ready(results)

    calls = {}
    for name in PASSES:
        for strategy, ranks in [("unsharded", 1), *meshes]:
            attend = unsharded if ranks == 1 else functools.partial(one_rank, strategy, ranks)
            attend = functools.partial(attend, implementation=implementation)
            function = jax.jit(functools.partial(run_pass, attend, name))
            compiled = function.lower(np.int32(0), *shape.arrays(ranks)).compile()
            some = sorted({0, ranks // 2, ranks - 1})
            for rank in range(ranks) if every_rank and ranks <= GPUS_PER_HOST else some:
                calls[name, strategy, ranks, rank] = functools.partial(call, compiled, ranks, rank)
    return calls


def measure(calls: dict[Any, Call], rounds: int) -> dict[Any, float]:
    """Median milliseconds by the clock, which unlike CUPTI's kernels counts copies and gaps too.

    A card slows as it draws power, so one short call would show what ran before it. A rank's call
    is repeated to last about as long as the unsharded one, and each round reverses the order.
    """
    for call in {key[:3]: call for key, call in calls.items()}.values():
        call()
    samples: dict[Any, list[float]] = {key: [] for key in calls}
    for index in range(rounds):
        for key in list(calls)[:: -1 if index % 2 else 1]:
            repeats = key[2]
            start = time.perf_counter()
            calls[key](repeats)
            samples[key].append(1e3 * (time.perf_counter() - start) / repeats)
    return {key: statistics.median(times) for key, times in samples.items()}


def summarize(milliseconds: dict[tuple[str, str, int, int], float]) -> list[dict]:
    """One row for each pass, strategy and number of ranks."""
    rows = []
    for name, strategy, ranks in dict.fromkeys(key[:3] for key in milliseconds if key[2] > 1):
        times = {key[3]: x for key, x in milliseconds.items() if key[:3] == (name, strategy, ranks)}
        whole, slowest = milliseconds[name, "unsharded", 1, 0], max(times.values())
        row = {"pass": name, "strategy": strategy, "ranks": ranks, "rank_ms": times}
        row |= {"unsharded_ms": whole, "ratio": slowest * ranks / whole}
        rows.append(row)
    return rows


def project(shape: Shape, ranks: int, forward_ms: float, backward_ms: float) -> float:
    """A ring's time if each step takes the longer of its compute and its transfer."""
    shard_bytes = 2 * shape.tokens // ranks * shape.kv_heads * shape.head_dim * 2
    send_ms = 1e3 * shard_bytes / (NVLINK_BYTES if ranks <= GPUS_PER_HOST else NETWORK_BYTES)

    def one_pass(compute_ms: float, step_transfer_ms: float) -> float:
        step_ms = compute_ms / ranks
        return step_ms + (ranks - 1) * max(step_ms, step_transfer_ms)

    # The backward sends float32 gradients too, and at the end sends them home with no overlap.
    backward = one_pass(backward_ms, 3 * send_ms) + send_ms if backward_ms else 0
    return one_pass(forward_ms, send_ms) + backward


def measured_table(run: dict[str, Any]) -> str:
    header = ["Pass", "Strategy", "Ranks", "Unsharded", "Fastest rank", "Slowest rank"]
    lines = []
    for row in run["rows"]:
        times = row["unsharded_ms"], min(row["rank_ms"].values()), max(row["rank_ms"].values())
        cells = [row["pass"], row["strategy"], str(row["ranks"]), *(f"{x:.1f}" for x in times)]
        lines.append([*cells, f"{row['ratio']:.2f}"])
    sizes = "{tokens:,} causal tokens, {heads} heads, {kv_heads} key heads and head dim {head_dim}"
    title = f"Milliseconds on one {run['device']}, for {sizes.format(**run['shape'])}:"
    return f"{title}\n\n{tables.table([*header, 'Slowest / even share'], 2, lines)}\n"


def projected_table(run: dict[str, Any]) -> str:
    """Each measured ring, and for one that fits a host, one of the same shards on eight hosts."""
    shape = Shape(**run["shape"])
    rings = {(x["pass"], x["ranks"]): x for x in run["rows"] if x["strategy"] == "ring"}
    lines = []
    for (name, ranks), row in rings.items():
        forward, both = (max(x["rank_ms"].values()) for x in (rings["fwd", ranks], row))
        # More ranks take more steps, each like the measured ones, and attention is quadratic.
        for hosts in (1, HOSTS) if ranks == GPUS_PER_HOST else (1,):
            longer = dataclasses.replace(shape, tokens=hosts * shape.tokens)
            total = project(longer, hosts * ranks, hosts * forward, hosts * (both - forward))
            speedup = hosts**2 * row["unsharded_ms"] / total
            times = (f"{x:.1f}" for x in (hosts * both, total, speedup))
            lines.append([name, f"{longer.tokens:,}", str(hosts * ranks), *times])
    header = ["Pass", "Tokens", "GPUs", "Compute, ms", "With transfers, ms", "Over one GPU"]
    title = (
        f"Projected from one {run['device']}, if each GPU sends {NVLINK_BYTES / 1e9:.0f} GB/s "
        f"within a host of {GPUS_PER_HOST} and {NETWORK_BYTES / 1e9:.0f} GB/s between hosts:"
    )
    return f"{title}\n\n{tables.table(header, 1, lines)}\n"


def write_docs(run: dict[str, Any]) -> None:
    report.replace_section(DOCS / "performance.md", "context parallelism", measured_table(run))
    report.replace_section(DOCS / "many-devices.md", "projection", projected_table(run))


def _mesh(text: str) -> tuple[str, int]:
    strategy, _, ranks = text.partition(":")
    if strategy not in STRATEGIES or not ranks.isdigit() or int(ranks) < 2:
        raise argparse.ArgumentTypeError(
            f"expected one of {tuple(STRATEGIES)}, a colon and 2 or more ranks, got {text!r}"
        )
    return strategy, int(ranks)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.context_parallel", description=__doc__)
    add = parser.add_argument
    for field in dataclasses.fields(Shape):
        add(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    usual = [("ring", 8), ("all_gather", 8), ("all_to_all", 8), ("ring", 64)]
    add("--meshes", nargs="+", type=_mesh, default=usual, metavar="STRATEGY:RANKS")
    add("--some-ranks", action="store_true", help="only the first, middle and last, as beyond 8")
    add("--rounds", type=int, default=timing.ROUNDS)
    add("--kernels", action="store_true", help="print each last rank's time by kernel")
    add("--compile-only", action="store_true", help="fill the caches, and time nothing")
    add("--output", type=pathlib.Path, default="results/context_parallel.json", help="%(default)s")
    add("--docs-from", type=pathlib.Path, metavar="JSON", help="only put this run in the manual")
    options = parser.parse_args(arguments)
    if options.docs_from:
        write_docs(json.loads(options.docs_from.read_text()))
        return
    shape = Shape(*(getattr(options, field.name) for field in dataclasses.fields(Shape)))
    if min(*dataclasses.astuple(shape), options.rounds) < 1:
        parser.error("sizes and --rounds must be at least 1")
    for strategy, ranks in options.meshes:
        if shape.tokens % (2 * ranks) or (strategy == "all_to_all" and shape.heads % ranks):
            parser.error(f"--tokens or --heads do not divide over {strategy}:{ranks}")
    if jax.default_backend() != "gpu":
        parser.error(f"this needs an NVIDIA GPU, and JAX found only {jax.devices()}")

    calls = prepare(shape, options.meshes, not options.some_ranks)
    if options.compile_only:
        return
    rows = summarize(measure(calls, options.rounds))
    run = {"device": jax.devices()[0].device_kind, "shape": dataclasses.asdict(shape), "rows": rows}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(run, indent=1))
    print(measured_table(run), projected_table(run), sep="\n")
    for key, call in calls.items():
        if options.kernels and key[3] == key[2] - 1:
            print(key, {name: round(x) for name, x in timing.kernel_times([call]).items()})


if __name__ == "__main__":
    main(sys.argv[1:])
