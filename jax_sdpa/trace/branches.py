"""Which scores each node of a program counts for, given the branches that they take.

A program computes every branch of a `lax.cond`. One that is not taken gets a cotangent of 0, but
may have no derivative there, and 0 times NaN is NaN. So derivatives are cut where it is not taken.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import FLOAT, NARROWINGS, Node

T = TypeVar("T")

# A cotangent of 0 stays 0 through these, whatever their operands hold.
_PASSING = (
    *("add", "subtract", "negate", "abs", "min", "max", "select", "branch", "stop_gradient"),
    *NARROWINGS,
)


class Branches(Generic[T]):
    """`condition(position)` gives a bool node's value, and `logic` does "and", "or" and "not"."""

    def __init__(
        self, nodes: Sequence[Node], condition: Callable[[int], T], logic: Callable[..., T]
    ) -> None:
        self._nodes, self._condition, self._logic = nodes, condition, logic
        self._taken: dict[int, T] = {}
        # For each float that counts only within branches, its users and which operand it is.
        self._users: dict[int, list[tuple[int, int]]] = {}
        always = {len(nodes) - 1}
        for user, node in reversed(list(enumerate(nodes))):
            if user in always:
                self._users.pop(user, None)
            elif user not in self._users:
                continue
            for number, x in enumerate(node.operands):
                if nodes[x].type != FLOAT:
                    continue
                if user in always and node.op != "branch":
                    always.add(x)
                else:
                    self._users.setdefault(x, []).append((user, number))

    def needs_cut(self, position: int) -> bool:
        return position in self._users and self._nodes[position].op not in _PASSING

    def taken(self, position: int) -> T:
        """Where a node that `needs_cut` counts."""
        for x in postorder([position], self._waits_for):
            if x not in self._taken:
                ways = [self._by_way_of(*use) for use in self._users[x]]
                self._taken[x] = functools.reduce(functools.partial(self._logic, "or"), ways)
        return self._taken[position]

    def _waits_for(self, x: int) -> list[int]:
        return [] if x in self._taken else [y for y, _ in self._users[x] if y in self._users]

    def _by_way_of(self, user: int, number: int) -> T:
        node = self._nodes[user]
        if node.op != "branch":
            return self._taken[user]
        side = self._condition(node.operands[0])
        side = side if number == 1 else self._logic("not", side)
        return self._logic("and", self._taken[user], side) if user in self._users else side
