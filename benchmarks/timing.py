"""Times calls by the sum of their kernels' durations, as CUPTI reports them."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ROUNDS = 5
CALLS_PER_ROUND = 3

# Runs once on one set of inputs, and waits for the device.
Call = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Timing:
    """The time of one call, in microseconds."""

    microseconds: float  # of the median round
    kernels: dict[str, float]  # that round's time, by kernel name
    rounds: list[float]


def kernel_times(calls: Sequence[Call]) -> dict[str, float]:
    """Makes each call once, and gives the mean microseconds a call spends in each kernel."""
    # JAX's own binding of CUPTI sees PyTorch's kernels too, but its public wrapper takes only
    # jitted functions. It is part of the CUDA plugin, so it cannot be imported without one.
    from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext as cupti

    cupti._cupti_init()
    try:
        for call in calls:
            call()
    finally:
        records = cupti._cupti_get_timings(False)  # detaching is slow, and breaks CUDA graphs
    if len(records) < len(calls):
        raise RuntimeError(f"CUPTI saw {len(records)} kernels in {len(calls)} calls")
    totals: dict[str, float] = collections.defaultdict(float)
    for name, milliseconds in records:
        totals[name] += milliseconds * 1000 / len(calls)
    return dict(totals)


def time_calls(contenders: Mapping[Any, Sequence[Call]], rounds: int = ROUNDS) -> dict[Any, Timing]:
    """Times contenders in turn. Each has a call for each set of inputs, and has been warmed up."""
    names = list(contenders)
    samples: dict[Any, list[dict[str, float]]] = {name: [] for name in names}
    for index in range(rounds):
        # A card slows as it draws power, so nobody always follows the same contender.
        for name in names[::-1] if index % 2 else names:
            calls = list(contenders[name])
            samples[name].append(kernel_times(calls * -(-CALLS_PER_ROUND // len(calls))))
    timings = {}
    for name, splits in samples.items():
        totals = [sum(split.values()) for split in splits]
        median = sorted(totals)[rounds // 2]
        timings[name] = Timing(median, splits[totals.index(median)], totals)
    return timings
