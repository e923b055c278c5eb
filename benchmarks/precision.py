"""Times float32 beside our bfloat16 and PyTorch, and compares its error with XLA's."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from benchmarks import rows, run, timing

OURS, HALF, TORCH = "float32", "bfloat16", "PyTorch"
ERROR = "Error / XLA's"
CHECKED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int, int]  # of the queries, keys and values
    causal: bool = False
    precision: str | None = None
    spread: float = 1  # how many times larger every second value is


WORKLOADS = [
    Workload("f32-mha-2k", (8, 2048, 16, 128), causal=True),
    Workload("f32-vit-1k", (32, 1024, 12, 64)),
    Workload("f32-highest-4k", (2, 4096, 16, 64), precision="highest"),
    Workload("f32-highest-4k-d128", (2, 4096, 16, 128), causal=True, precision="highest"),
    Workload("f32-mha-2k-redone", (8, 2048, 16, 128), causal=True, spread=1e12),
]


def arrays_of(w: Workload) -> tuple[jax.Array, ...]:
    """Queries, keys, values and a cotangent."""
    query, key, value, d_out = (rows.normal(seed, w.shape, jnp.float32) for seed in range(4))
    return query, key, value.at[:, ::2].multiply(w.spread), d_out


def step(w: Workload, attention: Callable[..., Any], train: bool, *arrays: jax.Array) -> Any:
    """The output, and then any gradients."""
    attend = functools.partial(attention, is_causal=w.causal)
    with jax.default_matmul_precision(w.precision):
        if not train:
            return (attend(*arrays[:3]),)
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return (out, *pull_back(arrays[3]))


def torch_step(w: Workload, train: bool, *tensors: Any) -> Any:
    import torch

    *inputs, d_out = (x.transpose(1, 2).detach() for x in tensors)
    inputs = [x.requires_grad_(train) for x in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=w.causal)
    return torch.autograd.grad(out, inputs, d_out) if train else out


def error_ratio(w: Workload, arrays: Sequence[jax.Array], out: jax.Array) -> float:
    """Of the last rows of one head. Raises if that is more than docs/precision.md promises."""
    head = [x[:1, :, :1] for x in arrays]
    (plain,) = step(w, jax.nn.dot_product_attention, False, *head)
    query, key, value, ours, plain = (np.asarray(x[0, :, 0]) for x in (*head[:3], out, plain))
    last = np.arange(len(key))[-CHECKED_ROWS:]
    exact = rows.exact_rows(query[last], key, value, last + 1 if w.causal else 0 * last + len(key))
    of_xla = rows.error(plain[last], exact, 0.01, "XLA")
    return rows.error(ours[last], exact, of_xla * (4 if w.precision else 1.1), "ours") / of_xla


def prepare(w: Workload) -> dict[tuple[bool, str], timing.Call]:
    arrays, attention = arrays_of(w), functools.partial(jax_sdpa.attention, implementation="cuda")
    return {
        (train, who): rows.compiled_call(
            functools.partial(step, w, attention, train), *(x.astype(who) for x in arrays)
        )
        for train in (False, True)
        for who in (OURS, HALF)
    }


def main(arguments: Sequence[str]) -> None:
    parser = rows.parser("precision", __doc__)
    parser.add_argument("--torch", action="store_true", help="time PyTorch too")
    options = parser.parse_args(arguments)
    chosen = rows.choose(parser, WORKLOADS, options.workloads)
    run.require_gpu()
    prepared, columns = rows.prepare_all(prepare, chosen), ("Pass", OURS, HALF, TORCH, ERROR)
    rows.print_head("Microseconds", columns)
    for w, calls in zip(chosen, prepared, strict=True):
        arrays = arrays_of(w)
        for train in (False, True):
            own = {who: calls[train, who] for who in (OURS, HALF)}
            if options.torch:
                own[TORCH] = rows.torch_call(torch_step, w, train, *arrays)
            (out, *_), *_ = (call() for call in own.values())
            cells = {
                "Pass": "train" if train else "fwd",
                ERROR: f"{error_ratio(w, arrays, out):.2f}",
            }
            found = timing.time_calls({who: [x] for who, x in own.items()})
            cells |= {who: f"{x.microseconds:.0f}" for who, x in found.items()}
            rows.print_row(w.name, columns, cells)
            if options.kernels:
                rows.print_kernels(found[OURS])


if __name__ == "__main__":
    main(sys.argv[1:])
