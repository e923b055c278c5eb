"""Reads XLA's own request for determinism, which JAX does not expose."""

import functools
import os
import pathlib
import re

_DETERMINISM = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
# A value ends at white space, unless it is quoted.
_FLAG = re.compile(r"""--([\w-]+)(?:=(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(\S*)))?""")


def ask_for_determinism() -> bool:
    return _ask_for_determinism(os.environ.get("XLA_FLAGS", ""))


@functools.lru_cache(maxsize=1)
def _ask_for_determinism(flags: str) -> bool:
    if flags.strip() and not flags.lstrip().startswith("-"):
        flags = pathlib.Path(flags).read_text()  # XLA takes anything else for a file of flags
    # A flag with no value is on, and a later setting replaces an earlier one.
    values = {x[1]: x[2] or x[3] or x[4] or "true" for x in _FLAG.finditer(flags)}
    return any(values.get(name, "").lower() in ("true", "1") for name in _DETERMINISM)
