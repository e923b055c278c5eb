"""Whether 32 bits can stand for a function's 64-bit values. If not, only JAX can run it.

The ranges of integer arithmetic are followed in scalars.py.
"""

import enum
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_sdpa.trace import ranges, replay, steps
from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import Unsupported
from jax_sdpa.trace.ranges import Range
from jax_sdpa.trace.steps import Step, Term

FLOAT64 = "float64 arithmetic that float32 would change"

# Sums and differences of such numbers fit. A closer range would compile anew for new values.
_SMALL: Range = (-(2**29), 2**29)
_LARGEST_CONTAINER = 64  # a longer one in a closure is data, and is not searched
_CORRECTLY_ROUNDED = ("add", "sub", "mul", "div", "sqrt")
# These do not magnify the relative error of an operand.
_WELL_CONDITIONED = ("mul", "div", "sqrt", "rsqrt", "square", "tanh")


class Fidelity(enum.IntEnum):
    """How the float32 that a program computes relates to the value as written."""

    EXACT = 0
    NEAREST = 1  # it is that value, rounded
    CLOSE = 2  # to a few units in the last place


def of_step(step: Step, inputs: Sequence[Fidelity]) -> Fidelity:
    """That of a primitive's results. Raises Unsupported where they may be far off."""
    worst = max(inputs, default=Fidelity.EXACT)
    if steps.is_jump(step):
        if worst:
            raise Unsupported(FLOAT64)
        return worst
    dtype = step.outputs[0].dtype
    if step.name == "convert_element_type" and step.inputs[0].dtype == np.float64:
        is_written = worst <= (Fidelity.NEAREST if dtype == np.float32 else Fidelity.EXACT)
        return worst if dtype == np.float64 else Fidelity.EXACT if is_written else Fidelity.CLOSE
    if dtype != np.float64:
        return worst
    if step.name == "convert_element_type":
        source = step.inputs[0].dtype
        return worst if steps.is_float(source) or source.itemsize < 4 else Fidelity.NEAREST
    if step.name in steps.EXACT:
        return max(worst, of_values(step.equation.params.get("fill_value") or 0))
    if step.name in _CORRECTLY_ROUNDED and not worst:
        return Fidelity.NEAREST
    if step.name in _WELL_CONDITIONED:
        return Fidelity.CLOSE
    raise Unsupported(FLOAT64)


def of_values(values: Any) -> Fidelity:
    wide = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    moved = abs(narrow[(narrow != wide) & ~np.isnan(wide)])
    if np.isinf(moved).any() or (moved < np.finfo(np.float32).tiny).any():
        raise Unsupported("float64 values outside float32's range")
    return Fidelity.NEAREST if moved.size else Fidelity.EXACT


def of_capture(term: Term) -> tuple[Fidelity, Range]:
    """What is known of a capture once it is cut to 32 bits. Raises Unsupported if that is wrong."""
    if term.dtype not in (np.int64, np.float64):
        return Fidelity.EXACT, ranges.ANY
    if not all(map(_is_known, postorder([term], lambda x: x.inputs))):
        raise Unsupported(f"a traced {term.dtype} array, whose values may not fit 32 bits")
    with jax.ensure_compile_time_eval():
        (array,) = replay.compute([term], {}, set())
    if not getattr(array, "is_fully_addressable", True):
        raise Unsupported(f"a {term.dtype} array on other hosts, whose values may not fit 32 bits")
    values = np.asarray(array)
    if term.dtype == np.float64:
        return of_values(values), ranges.ANY
    least, greatest = int(values.min(initial=0)), int(values.max(initial=0))
    if not ranges.fits((least, greatest)):
        raise Unsupported("an int64 array whose values do not fit int32")
    return Fidelity.EXACT, _SMALL if _SMALL[0] <= least and greatest <= _SMALL[1] else ranges.ANY


def _is_known(term: Term) -> bool:
    """While tracing, given that its inputs are."""
    if term.step:
        params = term.step.equation.params
        names_an_axis = any(not isinstance(x, int) for x in params.get("axes", ()))
        return "axis_name" not in params and not names_an_axis
    return term.value is not None and not isinstance(term.value, jax.core.Tracer)


def fits(term: Term) -> bool:
    try:
        of_capture(term)
    except Unsupported:
        return False
    return True


def check_nothing_was_cut(role: str, function: Callable[..., Any], result: Term) -> None:
    """Without x64, JAX silently cuts a NumPy value to 32 bits. Only the closure still shows it."""
    read = [
        x.value
        for x in postorder([result], lambda x: x.inputs)
        if isinstance(x.value, np.ndarray | np.generic | int | float)
    ]
    for wide in _wide_numpy_values(function, set()) if read else ():
        alike = [
            x for x in map(np.asarray, read) if x.shape == wide.shape and x.dtype.itemsize == 4
        ]
        if not alike:
            continue
        with np.errstate(over="ignore"):
            cut = wide.astype(f"{wide.dtype.kind}4")
        if any(np.array_equal(x, cut, equal_nan=True) for x in alike) and _is_spoilt(wide, cut):
            raise ValueError(
                f"{role} reads a NumPy {wide.dtype} of shape {wide.shape} with values from "
                f"{wide.min()} to {wide.max()}, which JAX cuts to {cut.dtype}: subtract an origin "
                "so that they fit, or turn on jax_enable_x64"
            )


def _is_spoilt(wide: np.ndarray, cut: np.ndarray) -> bool:
    if wide.dtype.kind != "f":
        return bool((wide != cut).any())
    # Rounding is to be expected, but not that it makes numbers equal that are whole units apart.
    large = abs(wide) > 2**24
    return len(np.unique(cut[large])) < len(np.unique(np.round(wide[large])))


def _wide_numpy_values(x: Any, seen: set[int]) -> Iterator[np.ndarray]:
    """Those that a function names, or that the functions and containers which it names do."""
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype in (np.int64, np.uint64, np.float64):
            yield np.asarray(x)
    elif id(x) not in seen:
        seen.add(id(x))
        for item in _named_by(x):
            yield from _wide_numpy_values(item, seen)


def _named_by(x: Any) -> Sequence[Any]:
    if inspect.isfunction(x) and x.__module__ and not x.__module__.startswith("jax."):
        named = [x.__globals__.get(name) for name in x.__code__.co_names]
        return [*named, *(x.__closure__ or ()), *(x.__defaults__ or ())]
    if isinstance(x, types.CellType):
        return gc.get_referents(x)  # nothing, while the variable is unbound
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, tuple | list | dict) and len(x) <= _LARGEST_CONTAINER:
        return list(x.values() if isinstance(x, dict) else x)
    return ()
