"""Routes `jax.nn.dot_product_attention` to `attention`, for models that cannot be edited."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_sdpa.api.attention import attention

# It is local to a thread and part of jit's cache key, so a function traced on one side of an
# override is traced again on the other.
_active = jax.make_user_context(default_value=False)
_lock = threading.Lock()
_open_overrides = 0  # in all threads, which share jax.nn
_original: Callable[..., Any]


def _routed(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dot_product_attention(*args: Any, **kwargs: Any) -> Any:
        if not _active.value:
            return original(*args, **kwargs)
        result = attention(*args, **kwargs)
        if not isinstance(result, tuple):
            return result
        out, residual = result
        return out, residual.astype(out.dtype)

    return dot_product_attention


@contextlib.contextmanager
def override() -> Iterator[None]:
    """Makes `jax.nn.dot_product_attention` run `attention`, in this thread.

    Use it as a context manager or as a decorator. It nests. Jitted functions are traced again
    inside it. The residual has the output's dtype, as `jax.nn`'s has.

    It does not reach a program that was lowered or compiled ahead of time, or a reference to the
    function taken outside any override, as by `from jax.nn import dot_product_attention`.
    """
    global _open_overrides, _original
    with _lock:
        if not _open_overrides:
            _original = jax.nn.dot_product_attention
            jax.nn.dot_product_attention = _routed(_original)
        _open_overrides += 1
    try:
        with _active(True):
            yield
    finally:
        with _lock:
            _open_overrides -= 1
            if not _open_overrides:
                jax.nn.dot_product_attention = _original
