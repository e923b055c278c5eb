"""An entry of the registry (dispatch/registry.py): one way to run one pass."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jax_sdpa.core.cards import Cards
from jax_sdpa.core.passes import Outputs
from jax_sdpa.core.task import Task


class Unsupported(Exception):
    """An entry cannot run a task. The message says why."""


class BadConfig(ValueError):
    """An explicit `Config` value cannot be honoured. The message says why."""


Choose = Callable[[Task], "Choice"]


class Planner(Protocol):
    """The code of an entry. `choose` finds the entry for another task, which this one relies on."""

    def plans(self, task: Task) -> Sequence[Any]:
        """The ways to run the task, the default first. Raises Unsupported if it has none."""

    def defers(self, task: Task, plan: Any) -> str | None:
        """Why another entry would be faster, if one would."""

    def run(self, task: Task, plan: Any, choose: Choose) -> Outputs:
        """Traces the pass."""

    def describe(self, task: Task, plan: Any, choose: Choose) -> dict[str, object]:
        """The facts that `explain` prints."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """What an entry takes, and its code.

    Attributes:
      name: What `explain` calls it.
      pass_name: That of a pass (core/passes.py), or of a costly gradient's flag.
      families: The values of `Config.kernel` that ask for it. The XLA path has none.
      cards: Those that it runs on. With None it runs on any platform.
      features: All that it takes (core/features.py). A task with any other is refused.
      needs: The feature that it is for, if any. A task without that does not hear of it.
      hands_over: Whether other families run the derivatives that its own cannot, even where
        `Config.kernel` asks for it.
    """

    name: str
    pass_name: str
    families: tuple[str, ...]
    cards: Cards | None
    features: frozenset[str]
    planner: Planner
    needs: str | None = None
    hands_over: bool = False


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a task runs, why, and what each entry that does not run it has against it."""

    entry: Entry
    plan: Any
    reason: str
    refusals: Mapping[str, str]

    @property
    def is_xla(self) -> bool:
        return self.entry.cards is None
