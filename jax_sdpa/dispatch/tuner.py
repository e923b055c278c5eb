"""Compiles, checks and times the candidate tilings of a call."""

import concurrent.futures
import dataclasses
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_sdpa import xla
from jax_sdpa.core.config import Config
from jax_sdpa.core.entry import Choice
from jax_sdpa.core.operands import Operands, Results, obstacle_to_derivatives
from jax_sdpa.core.passes import Backward, Forward, Pass
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels.job import FEW_QUERIES
from jax_sdpa.cuda.kernels.tiling import Tiling
from jax_sdpa.dispatch import autotune_cache, choice

ROUNDS = 5
BURST_SECONDS = 0.005
# One program runs on several copies of the data, so that it outlasts its own dispatch and finds
# nothing in L2.
MOST_COPIES = 8
_COPIES_BYTES = 1 << 30
# Of a result's norm: about ten times what rounding costs.
_TOLERANCES = {"bfloat16": 0.03, "float16": 0.006, "float32": 0.006, "float8_e4m3fn": 0.06}
_NOISE = 1.01  # the default stays unless it loses by more
_HOPELESS = 1.5

_RIVALS = 2  # another entry seldom wins, and its tilings take time to try

Program = Callable[[list[Pass]], list[Any]]


def tune(task: Task, samples: Sequence[Operands], normal: Callable[[Any], jax.Array]) -> Config:
    """Finds and stores a forward task's fastest tilings, and gives the forward one's Config.

    It is timed on the `samples`, which have no residual_out. `normal(like)` gives random data.
    """
    job = choice.choose(task).plan.job
    timed = dataclasses.replace(
        task, problem=dataclasses.replace(task.problem, residual_start=None)
    )
    cases: list[Pass] = [Forward(operands) for operands in samples]
    results = _references(timed, cases)
    best = {"forward": _fastest(timed, cases, results)}
    if task.sizes.queries > FEW_QUERIES and not obstacle_to_derivatives(task.operands):
        d_out = Results(normal(results[0].out))
        cases = [Backward(x, y, d_out) for x, y in zip(samples, results, strict=True)]
        if len(contenders(dataclasses.replace(timed, arrays=cases[0]))) > 1:
            best["backward"] = _fastest(timed, cases, _references(timed, cases))

    config = best["forward"].as_config(job)
    # The Config cannot say everything about a tiling, so a call that passes it needs the table too.
    as_asked = dataclasses.replace(job, problem=dataclasses.replace(job.problem, config=config))
    autotune_cache.store([job, as_asked], best)
    return config


def contenders(task: Task) -> list[Choice]:
    """The candidates that are worth timing, the default first."""
    choices = choice.candidates(task)
    own = [x for x in choices if x.entry is choices[0].entry]
    return own + [x for x in choices if x.entry is not choices[0].entry][:_RIVALS]


def _references(task: Task, cases: Sequence[Pass]) -> list[Any]:
    run = jax.jit(lambda arrays: xla.run(dataclasses.replace(task, arrays=arrays)))
    return [run(case) for case in cases]


def _fastest(task: Task, cases: list[Pass], expected: list[Any]) -> Tiling:
    """The fastest tiling in geometric mean over the cases."""
    task = dataclasses.replace(task, arrays=cases[0])
    choices = {x.plan.tiling: x for x in contenders(task)}
    name, tilings, batches = task.pass_name, list(choices), _with_copies(cases)

    def build(tiling: Tiling) -> Program:
        chosen = choices[tiling]

        def run(arrays: Pass) -> Any:
            own = dataclasses.replace(task, arrays=arrays)
            return chosen.entry.planner.run(own, chosen.plan, choice.choose)

        return jax.jit(lambda batch: list(map(run, batch))).lower(batches[0]).compile()

    programs = {}
    title = f"Tuning the {name} pass, {len(tilings)} plans"
    with (
        # With disable=None, tqdm draws only on a terminal.
        tqdm(desc=title, total=len(tilings) * (1 + ROUNDS), disable=None) as progress,
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        for tiling, program in zip(tilings, pool.map(build, tilings), strict=True):
            pairs = zip(batches, expected, strict=True)
            error = np.max([_error(program(batch)[0], wanted) for batch, wanted in pairs])
            if error <= _TOLERANCES[task.operands.query.dtype.name]:
                programs[tiling] = program
            else:
                warnings.warn(
                    f"jax_sdpa.autotune passes over {tiling}: its {name} pass differs from the "
                    f"XLA path's by {error:.2g} of the result's norm",
                    RuntimeWarning,
                    stacklevel=2,
                )
            progress.update()
        if not programs:
            raise RuntimeError(f"no plan for this call's {name} pass agrees with the XLA path")
        times = _race(programs, batches, lambda: progress.update(len(tilings)))
    return min(times, key=lambda tiling: times[tiling] * (1 if tiling == tilings[0] else _NOISE))


def _with_copies(cases: list[Pass]) -> list[list[Pass]]:
    """Each case several times over, with other copies of the keys and values."""
    size = sum(x.nbytes for x in jax.tree.leaves(cases[0]))
    caches = [{"key": cases[0].operands.key, "value": cases[0].operands.value}]
    for _ in range(min(_COPIES_BYTES // size, MOST_COPIES) - 1):
        caches.append(jax.tree.map(jnp.copy, caches[0]))
    batches = [
        [case._replace(operands=case.operands._replace(**x)) for x in caches] for case in cases
    ]
    # Committed, because the threads that compile do not inherit the default device.
    return jax.device_put(batches, jax.config.values["jax_default_device"])


@jax.jit
def _error(results: Any, expected: Any) -> jax.Array:
    """The largest relative error among a pass's results."""
    if isinstance(expected, Results):
        # A residual's error is that of the weights it stands for, but for float32's own.
        scale = jnp.maximum(jnp.abs(jnp.nan_to_num(expected.residual, neginf=0)) / 1024, 1)
        errors = [
            _distance(results.out, expected.out) / _size(expected.out),
            _distance(results.residual / scale, expected.residual / scale),
        ]
    else:
        # A gradient that cancels to nothing is judged beside the values'.
        least = 0.01 * _size(expected.value)
        errors = [
            _distance(got, wanted) / jnp.maximum(_size(wanted), least)
            for got, wanted in zip(results[:3], expected[:3], strict=True)
        ]
    return jnp.max(jnp.array(errors))


def _size(x: jax.Array) -> jax.Array:
    """The root mean square of the finite elements. It is never 0."""
    return jnp.sqrt(jnp.mean(jnp.where(jnp.isfinite(x), jnp.float32(x), 0) ** 2) + 1e-37)


def _distance(got: jax.Array, wanted: jax.Array) -> jax.Array:
    apart = jnp.where(jnp.isfinite(wanted), jnp.float32(got) - jnp.float32(wanted), 0)
    differs = jnp.any(jnp.isfinite(got) != jnp.isfinite(wanted))
    return jnp.where(differs, jnp.inf, jnp.sqrt(jnp.mean(apart**2)))


def _race(
    programs: Mapping[Tiling, Program], batches: list[list[Pass]], on_round: Callable[[], None]
) -> dict[Tiling, float]:
    """The median time of each program that stayed in the running."""
    rounds: dict[Tiling, list[float]] = {tiling: [] for tiling in programs}
    for index in range(ROUNDS):
        # A card slows as it draws power, so nobody always follows the same program.
        for tiling in list(rounds)[:: -1 if index % 2 else 1]:
            times = [seconds(programs[tiling], batch) for batch in batches]
            rounds[tiling].append(statistics.geometric_mean(times))
        if index:
            limit = _HOPELESS * min(map(min, rounds.values()))
            rounds = {tiling: x for tiling, x in rounds.items() if min(x) <= limit}
        on_round()
    return {tiling: statistics.median(x) for tiling, x in rounds.items()}


def seconds(program: Program, batch: list[Pass]) -> float:
    """The time of one run, among so many in a row that the device never waits for the host."""

    def burst(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs - 1):
            program(batch)
        jax.block_until_ready(program(batch))
        return (time.perf_counter() - start) / runs

    once = burst(1)
    return once if once > BURST_SECONDS else burst(math.ceil(BURST_SECONDS / once))
