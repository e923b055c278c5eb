def handlers() -> dict[str, dict[str, object]]:
    """The XLA FFI handlers, as capsules by target name and stage."""

def late_loads() -> int:
    """How many kernels were loaded in XLA's execute stage, where that can deadlock."""

def driver_version() -> int:
    """The newest CUDA version that the driver supports, as 1000 * major + 10 * minor."""

def card(ordinal: int, /) -> tuple[int, int, int, int]:
    """Capability major and minor, multiprocessors, and the most shared bytes for one block."""
