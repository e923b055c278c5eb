"""The scalars of sm90/order.h."""

from jax_sdpa.cuda.tiling import ceil_div


def divisor(value: int) -> tuple[int, int, int]:
    """A Divisor, as int32s."""
    shift = (value - 1).bit_length()
    return value, ceil_div(1 << (31 + shift), value) - (1 << 32), shift


def order(streams: int, ranks: int, width: int) -> tuple[int, ...]:
    """The Order of `ranks` tiles in each stream, through sections of about `width` streams."""
    width = max(min(width, streams), 1)
    odd = streams % width
    divisors = (*divisor(odd or 1), *divisor(width), *divisor(width * ranks))
    return (streams * ranks, odd * ranks, *divisors)
