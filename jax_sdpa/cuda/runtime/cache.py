"""A disk cache that a user's processes can share. Losing an entry only ever costs time.

It holds code that the GPU runs, so nothing is read that another user could have written.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import uuid
from pathlib import Path

_logger = logging.getLogger(__name__)

# An entry is this, the SHA-256 of its content, then its content.
_MAGIC = b"jax_sdpa cache 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size


class Untrusted(PermissionError):
    """Another user may write to a file or folder of the cache. The message says which, and why."""


def directory() -> Path:
    """$JAX_SDPA_CACHE_DIR, or jax_sdpa in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("JAX_SDPA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("jax_sdpa")


def read(name: str) -> bytes | None:
    """An entry's content, or None if it is missing, unreadable, untrusted or damaged."""
    path = directory() / name
    try:
        entry = read_trusted(path)
    except Untrusted as error:
        _warn_once(str(error))
        return None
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
    except Untrusted as error:
        _warn_once(str(error))
    except OSError as error:
        _warn_once(f"{directory()} cannot be written ({error.strerror})")
    else:
        return True
    return False


def read_trusted(path: Path) -> bytes:
    """A file's bytes. Raises OSError, which is Untrusted if another user could have put them."""
    check_folder(path.parent)
    with path.open("rb") as file:
        # The open file is judged, since its name may come to mean another.
        _check(path, os.fstat(file.fileno()))
        return file.read()


def publish(path: Path, content: bytes) -> None:
    """Replaces a file in one step, or raises OSError and leaves it as it was."""
    make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o644)  # whatever the umask, only its owner may write to it
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def make_folder(folder: Path) -> None:
    """Makes a folder of the cache for this user alone. Raises OSError, which may be Untrusted."""
    for level in _levels(folder):
        level.mkdir(0o700, parents=True, exist_ok=True)
        _check(level, level.stat())


def check_folder(folder: Path) -> None:
    """Raises Untrusted if another user may write to a folder of the cache, or to one around it."""
    for level in filter(os.path.isdir, _levels(folder)):
        _check(level, level.stat())


def _levels(folder: Path) -> list[Path]:
    """The folders from the cache's own down to this one."""
    root = directory()
    return [*(x for x in reversed(folder.parents) if x.is_relative_to(root)), folder]


def _check(path: Path, status: os.stat_result) -> None:
    if os.name != "posix":
        return  # modes mean nothing there, and no kernels run
    if status.st_uid not in (os.geteuid(), 0):
        raise Untrusted(f"{path} belongs to another user")
    if status.st_mode & stat.S_IWOTH:
        raise Untrusted(f"all users may write to {path}")
    if status.st_mode & stat.S_IWGRP and not _is_owners_own_group(status):
        raise Untrusted(f"the users of group {status.st_gid} may write to {path}")


def _is_owners_own_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of the same name, and a umask that lets it write."""
    import grp
    import pwd

    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid)
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {owner.pw_name}


def _header(content: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(content).digest()


@functools.cache
def _warn_once(reason: str) -> None:
    _logger.warning(
        "jax_sdpa is passing over its cache, and compiles its kernels anew: %s. Set "
        "JAX_SDPA_CACHE_DIR to a folder that you alone may write to.",
        reason,
    )
