"""A pass that is to run on one device."""

import dataclasses
import functools

from jax_sdpa.core import passes
from jax_sdpa.core.cards import Target
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem, Sizes


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a pass runs, which is known only when it is lowered.

    Attributes:
      platform: JAX's name for it, or None for any that has no lowering rule of its own.
      self_contained: Whether the program may call no library but ours, unless its Config asks.
      spare_multiprocessors: How many to leave free, for a collective that runs beside the pass.
    """

    platform: str | None
    self_contained: bool = False
    spare_multiprocessors: int = 0

    @property
    def on_accelerator(self) -> bool:
        return self.platform != "cpu"


@dataclasses.dataclass(frozen=True)
class Task:
    """What the entries of the registry are asked to run. Planning reads only the arrays' types.

    Attributes:
      card: The one to plan for, where there is one.
      part: Names a costly gradient, for the entry that adds it to a backward pass.
    """

    problem: Problem
    arrays: passes.Pass
    placement: Placement
    card: Target | None = None
    part: str | None = None

    @property
    def pass_name(self) -> str:
        return self.part or passes.name_of(self.arrays)

    @property
    def operands(self) -> Operands:
        return self.arrays.operands

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.operands)

    def configured(self, **fields: object) -> "Task":
        """The same with those fields of the Config."""
        config = dataclasses.replace(self.problem.config, **fields)  # type: ignore[arg-type]
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, config=config))
