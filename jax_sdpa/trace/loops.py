"""Which operations of a program lie in which loop.

A node stands for one value at each step of the counters that it depends on. A reduction is a loop
over one counter, and holds only the nodes that depend on it: the rest are computed before the loop.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from jax_sdpa.trace.graph import postorder
from jax_sdpa.trace.program import REDUCTIONS, Node, open_counters


def length(nodes: Sequence[Node], counter: int) -> int:
    return nodes[nodes[counter].operands[0]].value


class Loops:
    """`reads(position)` gives the nodes that one is computed from, by default its operands."""

    def __init__(
        self, nodes: Sequence[Node], reads: Callable[[int], Iterable[int]] | None = None
    ) -> None:
        self._nodes = nodes
        self._reads = reads or (lambda x: nodes[x].operands)
        self.counters = open_counters(nodes)
        self._invariants: dict[int, list[int]] = {}
        self._work: dict[int, int] = {}

    def order(self, results: Iterable[int], counter: int | None = None) -> list[int]:
        """The nodes to compute for the results, in a loop over the counter or outside all loops.

        A reduction stands for its whole loop.
        """
        if counter is None:
            return postorder(results, self._inputs)
        return [x for x in self._reached(results, counter) if counter in self.counters[x]]

    def invariants(self, results: Iterable[int], counter: int) -> list[int]:
        """The nodes that a loop over the counter reads from outside."""
        return [x for x in self._reached(results, counter) if counter not in self.counters[x]]

    def work(self, results: Sequence[int], counters: Sequence[int] = ()) -> int:
        """How many operations run to find the results at every step of the counters."""
        if not counters:
            return sum(map(self.work_of, self.order(results)))
        *outer, inner = counters
        steps = math.prod(length(self._nodes, counter) for counter in counters)
        inside = sum(map(self.work_of, self.order(results, inner)))
        return steps * inside + self.work(self.invariants(results, inner), outer)

    def work_of(self, x: int) -> int:
        """That of one node, or of a reduction's loop."""
        node = self._nodes[x]
        if node.op not in REDUCTIONS:
            return int(bool(node.operands) and node.op != "counter")
        if x not in self._work:
            counter, element = node.operands
            step = 1 + sum(map(self.work_of, self.order([element], counter)))
            self._work[x] = length(self._nodes, counter) * step
        return self._work[x]

    def _reached(self, results: Iterable[int], counter: int) -> list[int]:
        return postorder(results, lambda x: self._inputs(x) if counter in self.counters[x] else ())

    def _inputs(self, x: int) -> Iterable[int]:
        node = self._nodes[x]
        if node.op not in REDUCTIONS:
            return () if node.op == "counter" else self._reads(x)
        if x not in self._invariants:
            self._invariants[x] = self.invariants(node.operands[1:], node.operands[0])
        return self._invariants[x]
