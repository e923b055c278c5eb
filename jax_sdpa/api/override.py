"""Routes `jax.nn.dot_product_attention` to `attention`, for models that cannot be edited."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jax_sdpa.api import jax_nn
from jax_sdpa.core.config import Config

_logger = logging.getLogger(__name__)

# The override's Config, or None outside one. It is local to a thread and part of jit's cache key,
# so a function traced on one side of an override is traced again on the other.
_config = jax.make_user_context(default_value=None)
_lock = threading.Lock()
_open_overrides = 0  # in all threads, which share jax.nn
_original: Callable[..., Any]

# JAX sends it as each outermost trace starts.
_TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
# Outside jit, JAX traces each operation under its own name. Of those, only a product can be a part
# of an attention that was missed.
_SMALL_OPERATIONS = {*dir(jax.lax), *dir(jnp)} - {"dot", "dot_general", "einsum", "matmul"}


class _History(threading.local):
    """What this thread has traced and intercepted."""

    def __init__(self) -> None:
        self.calls = 0
        self.traces = 0
        self.last_traced = ""
        self.intercepted_in: object = None  # the last trace in which an override intercepted


_history = _History()


def _trace_starts(event: str, value: float, **details: Any) -> None:
    if event == _TRACE_EVENT and details["fun_name"].lstrip("_") not in _SMALL_OPERATIONS:
        _history.traces += 1
        _history.last_traced = details["fun_name"]


def override(config: Config | None = None) -> contextlib._GeneratorContextManager[None]:
    """Makes `jax.nn.dot_product_attention` run `attention`, in this thread.

    Use it as a context manager or as a decorator. It nests. Jitted functions are traced again
    inside it. Rows that see no key, and the residual, are as in `jax.nn`. `implementation="xla"`
    leaves the choice to jax_sdpa, and forward-mode derivatives need no switch.

    It does not reach a program that was lowered or compiled ahead of time, or a reference to the
    function taken outside any override, as by `from jax.nn import dot_product_attention`. If it
    intercepts no call in what JAX traces, it logs a warning.

    Args:
      config: For every intercepted call. By default, that of the override around this one.
    """
    if not isinstance(config, Config | None):
        raise TypeError(
            f"config must be a jax_sdpa.Config or None, got {config!r}. "
            "As a decorator, write @jax_sdpa.override() with its parentheses."
        )
    # A decorator enters anew for each call, and all of those share the event.
    return _override(config, threading.Event())


@contextlib.contextmanager
def _override(config: Config | None, settled: threading.Event) -> Iterator[None]:
    """`settled` is set once the override has intercepted a call, or reported that it did not."""
    calls, traces = _history.calls, _history.traces
    with _patched_jax_nn(), _config(config or _config.value or Config()):
        yield
    if _history.calls > calls:
        _history.intercepted_in = get_opaque_trace_state()
        settled.set()
    elif not settled.is_set() and (traced := _what_was_traced(traces)):
        settled.set()
        _logger.warning(
            "jax_sdpa.override() intercepted no call of jax.nn.dot_product_attention while JAX "
            "traced %s. Unless that reuses a function traced in an earlier override, its attention "
            "is unchanged: it may use einsums of its own, or a reference taken outside the "
            "override. A Flax layer can take jax_sdpa.flax.make_attention_fn() instead.",
            traced,
        )


def _what_was_traced(earlier_traces: int) -> str | None:
    # A trace that began before the override was not announced to it, but stages every operation.
    if not isinstance(jax.lax.iota(np.int32, 0), jax.core.Tracer):
        return _history.last_traced if _history.traces > earlier_traces else None
    # Later layers may reuse what the first one traced.
    is_reused = _history.intercepted_in == get_opaque_trace_state()
    return None if is_reused else "the function around it"


@contextlib.contextmanager
def _patched_jax_nn() -> Iterator[None]:
    global _open_overrides, _original
    with _lock:
        if not _open_overrides:
            _original = jax.nn.dot_product_attention
            jax.nn.dot_product_attention = _routed(_original)
            jax.monitoring.register_scalar_listener(_trace_starts)
        _open_overrides += 1
    try:
        yield
    finally:
        with _lock:
            _open_overrides -= 1
            if not _open_overrides:
                jax.nn.dot_product_attention = _original
                jax.monitoring.unregister_scalar_listener(_trace_starts)


def _routed(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dot_product_attention(*args: Any, **kwargs: Any) -> Any:
        if _config.value is None:
            return original(*args, **kwargs)
        _history.calls += 1
        # Libraries ask for "xla" wherever cuDNN would refuse the call.
        if kwargs.get("implementation") == "xla":
            kwargs["implementation"] = None
        # jax.nn's function has a forward mode, and its caller has no way to ask for ours.
        config = dataclasses.replace(kwargs.pop("config", None) or _config.value, forward_mode=True)
        return jax_nn.dot_product_attention(*args, **kwargs, config=config)

    return dot_product_attention
