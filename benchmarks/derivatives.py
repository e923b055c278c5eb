"""Times `jax.jvp` beside the forward pass, and second derivatives beside a training step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_sdpa
from benchmarks import run, timing
from benchmarks.workloads import Workload, generator

TANGENTS = [
    Workload("jvp-dit-1k", "jvp", 32, 1024, 1024, 16, 16, 64, 64),
    Workload("jvp-video-8k", "jvp", 1, 8192, 8192, 12, 12, 128, 128),
]
SECOND = [
    Workload("second-1k", "second", 32, 1024, 1024, 16, 16, 64, 64),
    Workload("second-causal-4k", "second", 2, 4096, 4096, 12, 12, 128, 128, causal=True),
    Workload("second-f32-1k", "second", 8, 1024, 1024, 16, 16, 64, 64, dtype="float32"),
]
TOLERANCE = 0.015  # of a result's norm

# Functions of the queries, keys, values and the output's cotangent. The first is the yardstick.
Passes = dict[str, Callable[[Any], Any]]


def tangent_passes(workload: Workload, implementation: Any) -> Passes:
    config = jax_sdpa.Config(forward_mode=True)
    attend = functools.partial(jax_sdpa.attention, implementation=implementation, config=config)
    return {
        "Forward": lambda x: attend(*x[:3]),
        "`jvp`": lambda x: jax.jvp(attend, x[:3], x[1:]),
    }


def second_passes(workload: Workload, implementation: Any) -> Passes:
    options = {"is_causal": workload.causal, "implementation": implementation}
    attend = functools.partial(jax_sdpa.attention, **options)

    def gradients(x: Any) -> Any:
        return jax.vjp(attend, *x[:3])[1](x[3])

    def penalty(x: Any) -> jax.Array:
        return sum(jnp.sum(y.astype(jnp.float32) ** 2) for y in gradients(x))

    return {
        "Train": gradients,
        "`grad` of `grad`": jax.grad(penalty),
        "`jvp` of `grad`": lambda x: jax.jvp(gradients, (x,), ((*x[1:], x[0]),)),
    }


def inputs(workload: Workload) -> tuple[jax.Array, ...]:
    return (*generator(workload)(0)[:3], generator(workload)(1)[0])


def measure(workload: Workload, passes: Callable[[Workload, Any], Passes]) -> dict[str, float]:
    """Microseconds for each pass, once its results agree with the XLA path's."""
    arrays = inputs(workload)
    compiled = {
        name: jax.jit(f).lower(arrays).compile() for name, f in passes(workload, "cuda").items()
    }
    for name, on_xla in list(passes(workload, "xla").items())[1:]:
        results = (jax.tree.leaves(f(arrays)) for f in (compiled[name], jax.jit(on_xla)))
        for found, expected in zip(*results, strict=True):
            if not _norm(found - expected.astype(jnp.float32)) <= TOLERANCE * _norm(expected):
                raise RuntimeError(f"{name} of {workload.name} differs from the XLA path's")

    def call(function: Any) -> Any:
        return jax.block_until_ready(function(arrays))

    timings = timing.time_calls(
        {name: [functools.partial(call, f)] for name, f in compiled.items()}
    )
    return {name: x.microseconds for name, x in timings.items()}


def _norm(x: jax.Array) -> float:
    return float(jnp.linalg.norm(x.astype(jnp.float32).ravel()))


def main() -> None:
    run.require_gpu()
    print(f"Microseconds, and times the first column, on {jax.devices()[0].device_kind}:")
    for workloads, passes in ((TANGENTS, tangent_passes), (SECOND, second_passes)):
        names = list(passes(workloads[0], None))
        print(f"\n| Workload | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
        for workload in workloads:
            first, *others = measure(workload, passes).values()
            cells = " | ".join(f"{x:.0f} ({x / first:.2f})" for x in others)
            print(f"| {workload.name} | {first:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
