"""Writes a score_mod's value with every rounding spelled out.

Left alone, the compiler picks which product to fuse into a sum, and picks differently from one
kernel or block to the next. A huge logit would then miss its own logsumexp by hundreds.
"""

from jax_sdpa.trace.builder import Builder
from jax_sdpa.trace.cuda_values import Writer
from jax_sdpa.trace.program import FLOAT, needed


class LogitWriter(Writer):
    """The score is also there as `input`, which is a float or a `mods::Product`."""

    def __init__(self, build: Builder, result: int) -> None:
        super().__init__(build, result)
        floats = {x for x in needed(build.nodes, [result]) if build.nodes[x].type == FLOAT}
        self._fusible = floats - self._accurate

    def definition(self, x: int) -> list[str]:
        # A sum names a product's factors in its place.
        mark = "[[maybe_unused]] " if self._product(x) else ""
        return [mark + line for line in super().definition(x)]

    def _expression(self, x: int) -> str:
        node = self._nodes[x]
        if product := self._product(x):
            return f"float({product})"
        if x not in self._fusible or node.op not in ("add", "subtract"):
            return super()._expression(x)
        left, right = node.operands
        terms = [self._term(left), ("-" if node.op == "subtract" else "") + self._term(right)]
        # Of two products the second is rounded. That is the steadier one, which scores can share.
        if self._variety(right) > self._variety(left):
            terms.reverse()
        return f"mods::sum({', '.join(terms)})"

    def _joined(self, x: int) -> str:
        node = self._nodes[x]
        if x in self._fusible and node.op == "reduce_add":
            return f"mods::sum({self.name(x)}, {self._term(node.operands[1])})"
        return super()._joined(x)

    def _product(self, x: int) -> str | None:
        """The node as a product that a sum may fuse, if it is one."""
        if x not in self._fusible:
            return None
        if self._nodes[x].op == "score":
            return "input"
        factors = self._as_product(self._nodes[x])
        return factors and f"mods::Product{{{', '.join(factors)}}}"

    def _term(self, x: int) -> str:
        return self._product(x) or self.name(x)

    def _variety(self, x: int) -> tuple[bool, int]:
        return "score" in self._uses[x], len(self._uses[x])
