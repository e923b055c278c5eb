"""What plans know of a card, and the cards that `Config(target=...)` can name."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Target:
    """The facts about a card that plans depend on."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one CTA may use


class Cards(NamedTuple):
    """Some compute capabilities."""

    words: str
    include: Callable[[tuple[int, int]], bool]


FROM_AMPERE = Cards("8.0 or later", lambda capability: capability >= (8, 0))
HOPPER = Cards("9.0", lambda capability: capability == (9, 0))

_SHARED_BYTES = {
    (7, 0): 98304,
    (7, 5): 65536,
    (8, 0): 166912,
    (8, 6): 101376,
    (8, 9): 101376,
    (9, 0): 232448,
    (10, 0): 232448,
    (12, 0): 101376,
}


def _card(device_kind: str, capability: tuple[int, int], multiprocessors: int) -> Target:
    return Target(device_kind, capability, multiprocessors, _SHARED_BYTES[capability])


# Each goes by the name that JAX gives it, so that a table tuned on such a card applies.
CARDS = {
    "V100": _card("Tesla V100-SXM2-32GB", (7, 0), 80),
    "T4": _card("Tesla T4", (7, 5), 40),
    "A100": _card("NVIDIA A100-SXM4-80GB", (8, 0), 108),
    "A30": _card("NVIDIA A30", (8, 0), 56),
    "A10": _card("NVIDIA A10", (8, 6), 72),
    "A40": _card("NVIDIA A40", (8, 6), 84),
    "RTX 3090": _card("NVIDIA GeForce RTX 3090", (8, 6), 82),
    "L4": _card("NVIDIA L4", (8, 9), 58),
    "L40S": _card("NVIDIA L40S", (8, 9), 142),
    "RTX 4090": _card("NVIDIA GeForce RTX 4090", (8, 9), 128),
    "H100": _card("NVIDIA H100 80GB HBM3", (9, 0), 132),
    "H100 PCIe": _card("NVIDIA H100 PCIe", (9, 0), 114),
    "H200": _card("NVIDIA H200", (9, 0), 132),
    "B200": _card("NVIDIA B200", (10, 0), 148),
    "GB200": _card("NVIDIA GB200", (10, 0), 152),
    "RTX 5090": _card("NVIDIA GeForce RTX 5090", (12, 0), 170),
}
