"""Times each rank's compute on a sharded sequence, one rank at a time on one GPU.

Transfers are left out: a rank gets its own arrays in place of the others'. Everything else that a
rank runs is timed, merges and reordering included. From these times it models real meshes.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import report, rows, tables, timing
from jax_sdpa import context_parallel
from jax_sdpa.api.arguments import abstract_operands, to_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.context_parallel import plans
from jax_sdpa.core.operands import Results
from jax_sdpa.core.passes import Backward, Forward
from jax_sdpa.core.shards import Shards
from jax_sdpa.primitives import definitions

PASSES = ("fwd", "train")
STRATEGIES = ("default", "ring", "all_gather", "all_to_all")
# The shares of the sequence that its packed documents have.
DOCUMENTS = (0.45, 0.01, 0.02, 0.25, 0.005, 0.12, 0.03, 0.06, 0.015, 0.04)
# What one GPU sends in a second, at the rated speeds of NVLink 4 and of a 400 Gb/s network card.
NVLINK_BYTES, NETWORK_BYTES, GPUS_PER_HOST = 450e9, 50e9, 8
MODELLED_TOKENS, MODELLED_GPUS = 1 << 20, (8, 64, 512)
DOCS = pathlib.Path(__file__).parent.parent / "docs"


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

    def segment_ids(self) -> np.ndarray:
        ends = np.cumsum(DOCUMENTS[:-1]) * self.tokens
        return np.searchsorted(ends, np.arange(self.tokens), "right").astype(np.int32)[None]


class Case(NamedTuple):
    """The unsharded call has one rank."""

    name: str  # of the pass
    mask: str  # "causal" or "documents"
    strategy: str = "default"
    ranks: int = 1


@dataclasses.dataclass(frozen=True)
class LoneRank:
    """A Transport with no peers. Barriers keep XLA from seeing that it gets what it sent.

    The work depends on the segment ids, so those that it gathers are the real ones.
    """

    rank: jax.Array
    all_ids: jax.Array

    def number(self) -> jax.Array:
        return self.rank

    def permute(self, x: jax.Array, pairs: Any) -> jax.Array:
        return jax.lax.optimization_barrier(x)

    def all_gather(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        if x.dtype == jnp.int32:
            return self.all_ids
        return jax.lax.optimization_barrier(jnp.concatenate([x] * groups.shape[1], axis))

    def reduce_scatter(self, x: jax.Array, groups: np.ndarray, axis: int) -> jax.Array:
        return jnp.split(jax.lax.optimization_barrier(x), groups.shape[1], axis)[0]

    def all_to_all(self, x: jax.Array, groups: np.ndarray) -> jax.Array:
        return jax.lax.optimization_barrier(x)


def one_rank(
    case: Case, implementation: str, rank: jax.Array, ids: jax.Array, *arrays: jax.Array
) -> Any:
    """The output, and in training the gradients. A strategy that is named gets zigzag shards."""
    *vectors, d_out = arrays
    own_ids = ids.reshape(case.ranks, 1, -1)[rank] if case.mask == "documents" else None
    problem, arguments = check_call(
        *vectors,
        is_causal=True,
        segment_ids=own_ids,
        implementation=implementation,
        residual_layout="BNT",
    )
    operands, run = to_operands(problem, arguments), definitions.run
    if case.ranks > 1:
        strategy: Any = None if case.strategy == "default" else case.strategy
        shards = Shards(case.ranks, is_zigzag=strategy in ("ring", "all_gather"), strategy=strategy)
        problem = dataclasses.replace(problem, shards=shards)
        ranks = context_parallel.Ranks(LoneRank(rank, ids), np.arange(case.ranks)[None])
        run = functools.partial(context_parallel.run, ranks, definitions.run)
    if case.name == "fwd":
        return run(problem, Forward(operands)).out, None
    problem = problem.before_backward()
    results = run(problem, Forward(operands))
    return results.out, run(problem, Backward(operands, results, Results(d_out)))


def cases(strategies: Sequence[str], ranks: int) -> list[Case]:
    """Documents run under the default strategy alone, whose ranks gather their ids."""
    return [
        case
        for name in PASSES
        for mask, own in (("causal", strategies), ("documents", ["default"]))
        for case in (Case(name, mask), *(Case(name, mask, x, ranks) for x in own))
    ]


def prepare(
    shape: Shape, chosen: Sequence[Case], implementation: str = "cuda"
) -> dict[tuple[Case, int], timing.Call]:
    """A call for each case and rank."""
    ids = jnp.asarray(shape.segment_ids())

    @functools.cache
    def inputs(ranks: int) -> list[jax.Array]:
        return [rows.normal(seed, x.shape) for seed, x in enumerate(shape.arrays(ranks))]

    def compile_case(case: Case) -> Any:
        function = jax.jit(functools.partial(one_rank, case, implementation))
        return function.lower(np.int32(0), ids, *shape.arrays(case.ranks)).compile()

    def call(compiled: Any, ranks: int, rank: int) -> None:
        jax.block_until_ready(compiled(np.int32(rank), ids, *inputs(ranks)))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = dict(zip(chosen, pool.map(compile_case, chosen), strict=True))
    return {
        (case, rank): functools.partial(call, compiled, case.ranks, rank)
        for case, compiled in programs.items()
        for rank in range(case.ranks)
    }


def measure(
    calls: dict[tuple[Case, int], timing.Call], rounds: int
) -> dict[tuple[Case, int], float]:
    """Median milliseconds by the clock, which unlike CUPTI's kernels counts copies and gaps too.

    A card slows as it draws power, so a case's ranks run back to back, which takes about as long as
    the unsharded call. Each round reverses the order.
    """
    for (_, rank), call in calls.items():
        if rank == 0:
            call()
    samples: dict[Any, list[float]] = {key: [] for key in calls}
    for index in range(rounds):
        for key in list(calls)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            calls[key]()
            samples[key].append(1e3 * (time.perf_counter() - start))
    return {key: statistics.median(times) for key, times in samples.items()}


def summarize(milliseconds: dict[tuple[Case, int], float]) -> list[dict]:
    """One row for each sharded case."""
    found = []
    for case in dict.fromkeys(case for case, _ in milliseconds if case.ranks > 1):
        times = [x for (other, _), x in milliseconds.items() if other == case]
        whole = milliseconds[Case(case.name, case.mask), 0]
        ratio = max(times) * case.ranks / whole
        found.append(case._asdict() | {"rank_ms": times, "unsharded_ms": whole, "ratio": ratio})
    return found


def measured_table(run: dict[str, Any]) -> str:
    header = ["Pass", "Mask", "Strategy", "Ranks", "Unsharded", "Fastest rank", "Slowest rank"]
    lines = []
    for row in run["rows"]:
        times = row["unsharded_ms"], min(row["rank_ms"]), max(row["rank_ms"])
        names = (str(row[x]) for x in Case._fields)
        lines.append([*names, *(f"{x:.1f}" for x in times), f"{row['ratio']:.2f}"])
    sizes = "{tokens:,} tokens, {heads} heads, {kv_heads} key heads and head dim {head_dim}"
    title = f"Milliseconds on one {run['device']}, for {sizes.format(**run['shape'])}:"
    return f"{title}\n\n{tables.table([*header, 'Slowest / even share'], 3, lines)}\n"


def default_plan(shape: Shape, ranks: int) -> plans.Plan:
    problem, arguments = check_call(*shape.arrays(ranks)[:3], is_causal=True)
    return plans.choose(Shards(ranks), problem, Forward(abstract_operands(problem, arguments)))


def modelled_table(run: dict[str, Any]) -> str:
    """Compute grows with the square of the length, and no transfer overlaps with it."""
    measured = Shape(**run["shape"])
    shape = dataclasses.replace(measured, tokens=MODELLED_TOKENS)
    growth, lines = (shape.tokens / measured.tokens) ** 2, []
    for row in (x for x in run["rows"] if (x["mask"], x["strategy"]) == ("causal", "default")):
        for gpus in MODELLED_GPUS:
            plan = default_plan(shape, gpus)
            # The backward pass sends the inputs again, two arrays like the output, and gradients.
            sent = plan.sent * (1 if row["name"] == "fwd" else 3.5)
            sending = 1e3 * sent / (NVLINK_BYTES if gpus <= GPUS_PER_HOST else NETWORK_BYTES)
            compute = growth * max(row["rank_ms"]) * row["ranks"] / gpus
            speedup = growth * row["unsharded_ms"] / (compute + sending)
            figures = (f"{x:,.0f}" for x in (gpus, sent / 1e6, compute, sending, speedup))
            lines.append([row["name"], str(plan), *figures])
    header = ["Pass", "Strategy", "GPUs", "Sent, MB", "Compute, ms", "Sending, ms", "Over one GPU"]
    title = (
        f"Modelled from one {run['device']} for {shape.tokens:,} causal tokens, if each GPU sends "
        f"{NVLINK_BYTES / 1e9:.0f} GB/s within a host of {GPUS_PER_HOST}, and all its bytes at "
        f"{NETWORK_BYTES / 1e9:.0f} GB/s once there are several hosts:"
    )
    return f"{title}\n\n{tables.table(header, 2, lines)}\n"


def write_docs(run: dict[str, Any]) -> None:
    report.replace_section(DOCS / "performance.md", "context parallelism", measured_table(run))
    report.replace_section(DOCS / "many-devices.md", "projection", modelled_table(run))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.context_parallel", description=__doc__)
    add = parser.add_argument
    for field in dataclasses.fields(Shape):
        add(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    add("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES[:3])
    add("--ranks", type=int, default=GPUS_PER_HOST)
    add("--rounds", type=int, default=timing.ROUNDS)
    add("--compile-only", action="store_true", help="fill the caches, and time nothing")
    add("--output", type=pathlib.Path, default="results/context_parallel.json", help="%(default)s")
    add("--docs-from", type=pathlib.Path, metavar="JSON", help="only put this run in the manual")
    options = parser.parse_args(arguments)
    if options.docs_from:
        write_docs(json.loads(options.docs_from.read_text()))
        return
    shape = Shape(*(getattr(options, field.name) for field in dataclasses.fields(Shape)))
    if min(*dataclasses.astuple(shape), options.rounds, options.ranks - 1) < 1:
        parser.error("sizes and --rounds must be at least 1, and --ranks at least 2")
    if shape.tokens % (2 * options.ranks) or shape.heads % options.ranks:
        parser.error("--tokens must be a multiple of twice --ranks, and --heads of --ranks")
    if jax.default_backend() != "gpu":
        parser.error(f"this needs an NVIDIA GPU, and JAX found only {jax.devices()}")

    calls = prepare(shape, cases(options.strategies, options.ranks))
    if options.compile_only:
        return
    run = {"device": jax.devices()[0].device_kind, "shape": dataclasses.asdict(shape)}
    run["rows"] = summarize(measure(calls, options.rounds))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(run, indent=1))
    print(measured_table(run), modelled_table(run), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
