"""A disk cache that processes can share. Losing an entry only ever costs time."""

import contextlib
import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

_logger = logging.getLogger(__name__)

# An entry is this, the SHA-256 of its content, then its content.
_MAGIC = b"jax_sdpa cache 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size


def directory() -> Path:
    """$JAX_SDPA_CACHE_DIR, or jax_sdpa in the user's cache folder. It may not exist yet."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("JAX_SDPA_CACHE_DIR") or os.path.join(caches, "jax_sdpa")
    return Path(os.path.expanduser(chosen))


def read(name: str) -> bytes | None:
    """An entry's content, or None if it is missing, unreadable or damaged."""
    path = directory() / name
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[_HEADER_BYTES:]
    if entry[:_HEADER_BYTES] != _header(content):
        _logger.info("ignoring the damaged cache entry %s", path)
        return None
    return content


def write(name: str, content: bytes) -> bool:
    """Stores an entry, and says whether that worked. Readers never see a part of one."""
    try:
        publish(directory() / name, _header(content) + content)
    except OSError as error:
        _warn_once(directory(), error.strerror)
        return False
    return True


def publish(path: Path, content: bytes) -> None:
    """Replaces a file in one step, or raises OSError and leaves it as it was."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _header(content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(content).digest()


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    _logger.warning(
        "jax_sdpa cannot write its cache in %s (%s), so every process compiles its kernels anew. "
        "Set JAX_SDPA_CACHE_DIR to a writable folder.",
        folder,
        reason,
    )
