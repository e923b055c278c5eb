"""The autotune cache: the tilings that `autotune` found fastest, by card and class of call.

It is one JSON file in the cache folder: {"version": 3, "winners": {class: {pass: tiling}}}. A
tiling is its kernel and its dataclass's fields.
"""

import dataclasses
import functools
import hashlib
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax

from jax_sdpa.core.config import Config
from jax_sdpa.core.operands import present
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels import mods, storage
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm90.key_config import PAIRED_KV, KeyTiling
from jax_sdpa.cuda.kernels.tiling import Tiling
from jax_sdpa.cuda.runtime import cache

VERSION = 3

_Table = dict[str, dict[str, Any]]

# Winners that could not be written, by file. They serve until the process ends.
_unsaved: dict[Path, _Table] = {}


class _Unusable(Exception):
    """The file is there, and is not a table that this release can read."""


def path() -> Path:
    return cache.directory() / "autotune.json"


def winner(job: Job, pass_name: str, tilings: Sequence[Tiling]) -> int | None:
    """Which of the tilings is the stored winner of the job's pass, if one is."""
    stored = _table().get(class_of(job), {}).get(pass_name)
    return next((i for i, tiling in enumerate(tilings) if _is_named_by(stored, tiling)), None)


def _is_named_by(stored: Any, tiling: Tiling) -> bool:
    """Up to version 2, two launches on other tiles did the work of sm90/paired_backward.cu."""
    record = _record(tiling)
    if isinstance(tiling, KeyTiling) and tiling.block_kv == PAIRED_KV and isinstance(stored, dict):
        return all(stored.get(x) == record[x] for x in ("kernel", "fused_dq", "splits"))
    return bool(record == stored)


def store(jobs: Sequence[Job], tilings: Mapping[str, Tiling]) -> None:
    """Remembers the winner of each pass for these jobs. An unusable file is left as it is."""
    record = {name: _record(tiling) for name, tiling in tilings.items()}
    entries = {class_of(job): record for job in jobs}
    try:
        cache.make_folder(path().parent)
        # Processes that tune at the same time must not drop each other's winners.
        with filelock.FileLock(path().with_suffix(".lock")):
            table = {"version": VERSION, "winners": _read() | entries}
            cache.publish(path(), json.dumps(table, indent=1, sort_keys=True).encode())
    except (OSError, _Unusable) as error:
        _unsaved.setdefault(path(), {}).update(entries)
        warnings.warn(
            f"jax_sdpa cannot store what autotune found in {path()}: {error}. It holds for this "
            "process only.",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        for name in entries:
            _unsaved.get(path(), {}).pop(name, None)


def is_in_use() -> bool:
    """The processes of a job must compile the same program, and each may have its own table."""
    return jax.process_count() == 1


def digest(task: Task) -> str:
    """Changes whenever a winner does that a shard of this task's batch and heads could use."""
    forms = [_fields(storage.job_for(task, has_fp8_products=x)) for x in (False, True)]

    def may_serve(name: str, whole: Mapping[str, str]) -> bool:
        fields = dict(field.partition("=")[::2] for field in name.split(", "))
        batch, heads = fields.get("batch", ""), fields.get("heads", "").partition("/")[0]
        return (
            fields | {key: whole[key] for key in ("batch", "heads")} == whole
            and batch in {str(1 << k) for k in range(int(whole["batch"]).bit_length())}
            and heads
            in {str(n) for n in range(1, task.sizes.heads + 1) if task.sizes.heads % n == 0}
        )

    related = {
        name: entry
        for name, entry in _table().items()
        if any(may_serve(name, form) for form in forms)
    }
    return hashlib.sha256(json.dumps(related, sort_keys=True).encode()).hexdigest()[:32]


def class_of(job: Job) -> str:
    """Names the calls that share a winner. Batch sizes and lengths go by powers of two."""
    return ", ".join(f"{name}={x}" for name, x in _fields(job).items())


def _fields(job: Job) -> dict[str, str]:
    problem, sizes, target = job.problem, job.sizes, job.target
    # The first changes no kernel, and the second is the card.
    config = dataclasses.replace(problem.config, forward_mode=False, target=None)
    bounds = (problem.window_left, problem.window_right)
    features = [name for name, _ in present(job.operands)]
    features = [name for name in features[3:] if name != "residual_out"]
    features += [
        name for name in ("soft_cap", "dropout_rate", "full_precision") if getattr(problem, name)
    ]
    mod_text = mods.stored_source(problem)
    fields = {
        "card": f"{target.name}/{target.multiprocessors}",
        "dtype": "/".join(dict.fromkeys(x.dtype.name for x in job.operands[:2])),
        "batch": _bucket(math.prod(sizes.batch)),
        "queries": _bucket(sizes.queries),
        "keys": _bucket(sizes.keys),
        "heads": f"{sizes.heads}/{sizes.key_heads}",
        "dims": f"{sizes.head_dim}/{sizes.value_dim}",
        "window": "/".join("-" if x is None else str(_bucket(x)) for x in bounds),
        "features": "+".join(features),
        "mods": hashlib.sha256(mod_text.encode()).hexdigest()[:16] * job.has_mods,
        "lists": _lists(job),
        # Only what differs from the default, so that a new field renames no class.
        **{name: x for name, x in vars(config).items() if x != getattr(Config(), name)},
    }
    return {name: str(x) for name, x in fields.items() if x not in (None, "")}


def _lists(job: Job) -> str | None:
    if job.operands.selection is None:
        return None
    problem, picks = job.problem, _bucket(job.operands.selection.shape[-1])
    return f"{picks}/{problem.selection_block}/{problem.selection_rows}/{job.list_pack}"


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length() if count > 0 else 0


def _record(tiling: Tiling) -> dict[str, Any]:
    return {"kernel": tiling.kernel, **dataclasses.asdict(tiling)}


def _table() -> _Table:
    if not is_in_use():
        return {}
    try:
        stored = _read()
    except _Unusable as error:
        _warn_once(path(), str(error))
        stored = {}
    return stored | _unsaved.get(path(), {})


def _read() -> _Table:
    try:
        content = json.loads(cache.read_trusted(path()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise _Unusable(f"it cannot be read ({error})") from None
    version = content.get("version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise _Unusable(f"it has version {version}, and this release reads up to {VERSION}")
    table = content.get("winners") if version in range(1, VERSION + 1) else None
    if not isinstance(table, dict) or not all(isinstance(x, dict) for x in table.values()):
        raise _Unusable("it is not a table of winners")
    for migrate in (_from_version_1, _from_version_2)[int(content["version"]) - 1 :]:
        table = migrate(table)
    return table


def _from_version_1(table: _Table) -> _Table:
    """Its tilings had the kernels' C++ constants as `options`, and its classes every flag."""
    choices = {
        "kThreads": "threads",
        "kQueryStages": "query_stages",
        "kKeyStages": "key_stages",
        "kWithQueries": "fused_dq",
        "kSlice": "warp_keys",
        "kResidentBlocks": "resident_ctas",
        "kBalanced": "stream_k",
    }

    def migrate(record: Any) -> Any:
        if not isinstance(record, dict) or not isinstance(record.get("options"), dict):
            return record
        fields = {name: x for name, x in record.items() if name != "options"}
        return fields | {
            choices[name]: x for name, x in record["options"].items() if name in choices
        }

    return {
        name.removesuffix(", deterministic=False"): {key: migrate(x) for key, x in entry.items()}
        for name, entry in table.items()
    }


def _from_version_2(table: _Table) -> _Table:
    """Precise gradients were not the default. A winner without them now serves with them too."""
    precise, later = ", precise_gradients=True", ", batch_invariant=True"
    imprecise = {name: entry for name, entry in table.items() if precise not in name}

    def without(name: str) -> str:
        head, flag, _ = name.partition(later)
        return f"{head}, precise_gradients=False{flag}"

    return (
        {without(name): entry for name, entry in imprecise.items()}
        | imprecise
        | {name.replace(precise, ""): entry for name, entry in table.items() if precise in name}
    )


@functools.cache
def _warn_once(file: Path, reason: str) -> None:
    warnings.warn(
        f"jax_sdpa is passing over its autotuning table {file}: {reason}. Move the file away to "
        "start a new table.",
        RuntimeWarning,
        stacklevel=2,
    )
