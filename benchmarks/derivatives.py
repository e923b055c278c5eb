"""Times `jax.jvp` and a Hessian-vector product beside the forward pass alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import run, timing
from benchmarks.workloads import Workload, generator

WORKLOADS = [
    Workload("jvp-dit-1k", "jvp", 32, 1024, 1024, 16, 16, 64, 64),
    Workload("jvp-video-8k", "jvp", 1, 8192, 8192, 12, 12, 128, 128),
]
TOLERANCE = 0.01  # of the tangent's norm


def passes(implementation: Any) -> dict[str, Callable[[Any, Any], Any]]:
    """Functions of the inputs and their tangents."""
    config = jax_sdpa.Config(forward_mode=True)
    attend = functools.partial(jax_sdpa.attention, implementation=implementation, config=config)
    gradient = jax.grad(lambda *x: jnp.sum(attend(*x).astype(jnp.float32) ** 2), (0, 1, 2))
    return {
        "Forward": lambda primals, _: attend(*primals),
        "`jvp`": functools.partial(jax.jvp, attend),
        "`jvp` of `grad`": functools.partial(jax.jvp, gradient),
    }


def measure(workload: Workload) -> dict[str, float]:
    """Microseconds for each pass, once the tangent agrees with the XLA path's."""
    arrays = [generator(workload)(seed)[:3] for seed in (0, 1)]
    compiled = {name: jax.jit(f).lower(*arrays).compile() for name, f in passes("cuda").items()}
    found, expected = (
        np.float32(f(*arrays)[1]) for f in (compiled["`jvp`"], jax.jit(passes("xla")["`jvp`"]))
    )
    if not np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(expected):
        raise RuntimeError(f"the tangent of {workload.name} differs from the XLA path's")

    def call(function: Any) -> Any:
        return jax.block_until_ready(function(*arrays))

    calls = {name: [functools.partial(call, f)] for name, f in compiled.items()}
    # Its long runs would heat the card for the others.
    slow = dict([calls.popitem()])
    timings = timing.time_calls(calls) | timing.time_calls(slow, rounds=1)
    return {name: x.microseconds for name, x in timings.items()}


def main() -> None:
    run.require_gpu()
    print(f"Microseconds, and times the forward pass, on {jax.devices()[0].device_kind}:\n")
    print(f"| Workload | {' | '.join(passes(None))} |\n|---|--:|--:|--:|")
    for workload in WORKLOADS:
        forward, *others = measure(workload).values()
        cells = " | ".join(f"{x:.0f} ({x / forward:.2f})" for x in others)
        print(f"| {workload.name} | {forward:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
