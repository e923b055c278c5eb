"""Compiles, checks and times contenders on workloads. A failure costs only its own entry."""

import concurrent.futures
import dataclasses
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks import checking, tables, timing
from benchmarks.contender import Contender, Unsupported, Variant
from benchmarks.workloads import Inputs, Workload, generator, make_inputs

Prepared = concurrent.futures.Future[Sequence[Variant]]
# By workload, pass and contender.
Plan = dict[Workload, dict[str, dict[str, Prepared]]]


def prepare(
    workloads: Sequence[Workload],
    contenders: Mapping[str, Contender],
    passes: Sequence[str] = ("fwd", "train"),
    modules: Sequence[str] = (),
) -> Plan:
    """Compiles everything and imports `modules`, in threads.

    It all ends before any timing starts, because compilers launch kernels that would be counted.
    """
    plan: Plan = {}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        # What fails in a task that nobody waits for fails again where it is needed.
        pool.submit(lambda: [importlib.import_module(module) for module in modules])
        for workload in workloads:
            for name in workload.passes:
                if name in passes:
                    train = name == "train"
                    plan.setdefault(workload, {})[name] = {
                        who: pool.submit(contender, workload, train)
                        for who, contender in contenders.items()
                    }
                    pool.submit(checking.comparison, workload, train)
            if workload in plan:
                pool.submit(generator, workload)
                pool.submit(checking.reference, workload)
    return plan


def _why_not(error: Exception) -> dict[str, str]:
    if isinstance(error, Unsupported):
        return {"unsupported": str(error)}
    return {"failed": f"{type(error).__name__}: {error}"[:2000]}


def _measure_pass(
    workload: Workload,
    contenders: Mapping[str, Prepared],
    inputs: Sequence[Inputs],
    expected: checking.Results,
) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {name: {} for name in contenders}
    calls, errors = {}, {}
    for name, prepared in contenders.items():
        try:
            variants = prepared.result()
        except Exception as error:
            results[name] = _why_not(error)
            continue
        for variant in variants:
            try:
                bound = [variant.bind(one) for one in inputs]
                outputs = [variant.to_jax(output) for output in bound[0]()]
                # Dropping a peer for a fault in its gradients would flatter us. It is marked.
                strict = name.startswith(tables.OURS)
                errors[name, variant.label] = checking.check(workload, outputs, expected, strict)
                calls[name, variant.label] = bound
            except Exception as error:
                results[name] = _why_not(error)
    slowest_first = sorted(timing.time_calls(calls).items(), key=lambda x: -x[1].microseconds)
    for (name, label), time in slowest_first:
        results[name] = dataclasses.asdict(time) | {
            "variant": label,
            "errors": errors[name, label],
            "wrong_gradients": not checking.are_right(workload, errors[name, label].values()),
        }
    return results


def measure(plan: Plan) -> Iterator[dict[str, Any]]:
    """Gives a row of results for each pass of each workload, as soon as it is known."""
    for workload, passes in plan.items():
        inputs = make_inputs(workload)
        expected = checking.reference(workload)(inputs[0])
        for name, contenders in passes.items():
            yield {
                "workload": dataclasses.asdict(workload),
                "pass": name,
                "flops": workload.flops(name == "train"),
                "cache_bytes": workload.cache_bytes(),
                "results": _measure_pass(workload, contenders, inputs, expected),
            }
        del inputs, expected
