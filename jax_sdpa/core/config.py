"""The user's say in how a call runs."""

import dataclasses

from jax_sdpa.core.cards import CARDS

# The values of Config.kernel. The registry (dispatch/registry.py) adds those of its entries.
KERNEL_FAMILIES: list[str] = []


@dataclasses.dataclass(frozen=True)
class Config:
    """Overrides for the plan of a call. `None` fields are chosen for you.

    An explicit value is honoured or refused with the reason. The XLA path ignores the tuning
    fields.

    Attributes:
      kernel: The kernel family, "sm90" or "sm80", or "cudnn".
      block_q: Query rows in a tile of the forward pass.
      block_kv: Keys in a block of the forward pass.
      pack_gqa: Whether the query heads of one key head share a tile.
      num_splits: Into how many parts the forward pass cuts each sequence's keys.
      deterministic: Whether gradients are bit-identical from run to run.
      forward_mode: Whether `jax.jvp`, `jax.jacfwd` and `jax.linearize` work.
      precise_gradients: Whether derivatives stay as accurate as plain attention's where one key
        takes nearly all of a row's weight. False trades that for time.
      batch_invariant: Whether a row's output and residual have the same bits in any batch, at any
        length, in chunks, in pages, in training and in decoding.
      target: The card to plan and compile for, such as "A100", in place of the one at hand.
    """

    kernel: str | None = None
    block_q: int | None = None
    block_kv: int | None = None
    pack_gqa: bool | None = None
    num_splits: int | None = None
    deterministic: bool = False
    forward_mode: bool = False
    precise_gradients: bool = True
    batch_invariant: bool = False
    target: str | None = None

    def __post_init__(self) -> None:
        if self.kernel is not None and self.kernel not in KERNEL_FAMILIES:
            raise ValueError(
                f"Config.kernel must be one of {tuple(KERNEL_FAMILIES)} or None, "
                f"got {self.kernel!r}"
            )
        if self.target not in (None, *CARDS):
            raise ValueError(
                f"Config.target must be one of {tuple(CARDS)} or None, got {self.target!r}"
            )
        for name in ("block_q", "block_kv", "num_splits"):
            count = getattr(self, name)
            if count is None:
                continue
            if isinstance(count, bool) or not isinstance(count, int):
                raise TypeError(f"Config.{name} must be an int or None, got {count!r}")
            if count < 1:
                raise ValueError(f"Config.{name} must be at least 1, got {count}")
        if self.pack_gqa is not None and not isinstance(self.pack_gqa, bool):
            raise TypeError(f"Config.pack_gqa must be a bool or None, got {self.pack_gqa!r}")
        for name in ("deterministic", "forward_mode", "precise_gradients", "batch_invariant"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"Config.{name} must be a bool, got {flag!r}")
