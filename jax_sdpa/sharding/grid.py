"""The devices of an XLA sharding, arranged by the axes that attention can split."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_sdpa.core.problem import Sizes
from jax_sdpa.sharding import labels
from jax_sdpa.sharding.labels import GROUP, HEADS, KEY_HEADS, SEQUENCE

HloSharding = Any

_IDLE = "i"  # devices that repeat each other's work


@dataclasses.dataclass(frozen=True)
class DeviceGrid:
    """Device ids in an array with a letter for each axis.

    The heads are split along two axes: KEY_HEADS, which splits the keys too, and GROUP, whose
    devices hold the same keys.
    """

    devices: np.ndarray
    axes: str

    @classmethod
    def finest(cls, arrays: Sequence[tuple[HloSharding, str]], sizes: Sizes) -> "DeviceGrid":
        """The finest split of the work that one of these labelled shardings makes.

        Keys are split only as far as they come split: otherwise their gradient would need a gather.
        """
        key_parts = max(
            cls._of(sharding, label, sizes, sizes.key_heads).count(KEY_HEADS)
            for sharding, label in arrays
            if HEADS not in label
        )
        # The first array whose tokens stay split decides: the queries, or else the keys.
        models = [x for x in arrays if SEQUENCE in x[1]][:1] or arrays
        grids = (cls._of(sharding, label, sizes, key_parts) for sharding, label in models)
        return max(grids, key=lambda grid: grid.count(grid.axes.removesuffix(_IDLE)))

    @classmethod
    def _of(cls, sharding: HloSharding, label: str, sizes: Sizes, key_parts: int) -> "DeviceGrid":
        """Splits batch axes and heads as `sharding` does, as far as that divides them evenly."""
        axes = labels.batch_letters(sizes) + KEY_HEADS + GROUP + SEQUENCE + _IDLE
        if not sharding.is_tiled():
            return cls(np.zeros((1,) * len(axes), np.int64), axes)
        tiles = sharding.tile_assignment_dimensions()
        lengths = labels.letter_sizes(sizes)
        factors: list[tuple[str, int]] = []
        for letter, count in zip(label.ljust(len(tiles), _IDLE), tiles, strict=True):
            even = count if letter == SEQUENCE else math.gcd(count, lengths.get(letter, 1))
            if letter in (HEADS, KEY_HEADS):
                distinct = math.gcd(even, key_parts)
                factors += [(KEY_HEADS, distinct), (GROUP, even // distinct)]
            elif even > 1:
                factors.append((letter, even))
            factors.append((_IDLE, count // even))
        devices = np.reshape(sharding.tile_assignment_devices(), [size for _, size in factors])
        return cls(_regroup(devices, "".join(axis for axis, _ in factors), list(axes)), axes)

    def count(self, axes: str) -> int:
        """How many devices lie along these axes."""
        return math.prod(self.devices.shape[self.axes.index(axis)] for axis in axes)

    def tiles(self, label: str) -> np.ndarray:
        """The devices that hold each tile of an array, with its replicas on one more axis."""
        split = [*map(labels.factors, label), self._others(labels.factors(label))]
        return np.ascontiguousarray(_regroup(self.devices, self.axes, split))

    def groups(self, axes: str) -> np.ndarray:
        """One row for each set of devices that differ only along `axes`."""
        return _regroup(self.devices, self.axes, [self._others(axes), axes])

    def _others(self, axes: str) -> str:
        return "".join(axis for axis in self.axes if axis not in axes)


def parts_along(letter: str, sharding: HloSharding, label: str) -> int:
    """Into how many parts a sharding cuts the axis that has this letter, if there is one."""
    if letter not in label or not sharding.is_tiled():
        return 1
    return sharding.tile_assignment_dimensions()[label.index(letter)]


def _regroup(devices: np.ndarray, axes: str, groups: list[str]) -> np.ndarray:
    """Gives one axis for each group, made of all the axes that bear the group's letters."""
    members = [
        [index for letter in group for index, axis in enumerate(axes) if axis == letter]
        for group in groups
    ]
    shape = [math.prod(devices.shape[index] for index in group) for group in members]
    return devices.transpose([index for group in members for index in group]).reshape(shape)
