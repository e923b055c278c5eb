"""The scalars of sm90/order.h."""

from jax_sdpa.cuda.kernels.builder import divisors


def order(streams: int, ranks: int, width: int) -> tuple[int, ...]:
    """The Order of `ranks` tiles in each stream, through sections of about `width` streams."""
    width = max(min(width, streams), 1)
    odd = streams % width
    return (streams * ranks, odd * ranks, *divisors(odd or 1, width, width * ranks))
