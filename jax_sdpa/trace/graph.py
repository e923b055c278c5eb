"""The order in which to visit a graph of dependencies."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def postorder(roots: Iterable[T], inputs_of: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they depend on, each after its inputs.

    The order follows from the graph's structure alone. It needs no recursion, since a long function
    is a deep graph.
    """
    order: list[T] = []
    seen: set[T] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            pending.append((item, True))
            pending += [(x, False) for x in reversed(list(inputs_of(item)))]
    return order
