"""Runs a Hopper pass on copies of float32 vectors, and the sm80 pass on the heads left out."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_sdpa.core.entry import Unsupported
from jax_sdpa.cuda.kernels.builder import Builder
from jax_sdpa.cuda.kernels.float32 import copies
from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.sm80 import backward as sm80_backward
from jax_sdpa.cuda.kernels.sm80 import forward as sm80_forward
from jax_sdpa.cuda.kernels.sm80.refine_delta import RefineConfig
from jax_sdpa.cuda.kernels.sm90 import backward, forward, key_tilings, memory, tangent
from jax_sdpa.cuda.kernels.tiling import Tiling
from jax_sdpa.cuda.runtime.program import Launch

# Where a vector is in fewer dot products than this, or a call has fewer multiply-adds, the copies
# and their launches take longer than they save.
_LEAST_USES = 192
_LEAST_WORK = 1 << 29
_WIDEST = 128  # with more columns, parts leave too few registers


@dataclasses.dataclass(frozen=True)
class Family:
    """A family's planner of one pass."""

    tilings: Callable[[Job], Sequence[Tiling]]
    add: Callable[[Builder, Any], None]


@dataclasses.dataclass(frozen=True)
class NarrowedPass:
    """A pass on `hopper`. Only with a family to `redo` heads can it take scaled copies."""

    hopper: Family
    redo: Family | None = None

    def tilings(self, job: Job) -> Sequence[Tiling]:
        if self.redo and job.problem.config.kernel != "sm90" and (reason := self._slower(job)):
            raise Unsupported(reason)
        narrowed = self._narrowed(job)
        if narrowed.float_parts > 1 and max(job.sizes.head_dim, job.sizes.value_dim) > _WIDEST:
            raise Unsupported(f"it multiplies floats in parts at head dims up to {_WIDEST}")
        if narrowed.has_scaled_copies and not (self.redo and self.redo.tilings(job)):
            return []
        return self.hopper.tilings(narrowed)

    def _slower(self, job: Job) -> str | None:
        """Why the sm80 family would be faster, if it would."""
        if not self._narrowed(job).has_scaled_copies:
            return "it cannot scale copies for a traced scale or a score_mod with a slope"
        sizes, keys = job.sizes, memory.mean_keys(job)
        rows = sizes.queries * sizes.group
        products = 3 if job.problem.full_precision else 1
        uses = keys * min(rows / sizes.keys, 1)
        work = job.batch_heads * rows * keys * (sizes.head_dim + sizes.value_dim)
        if job.has_few_rows or products * uses < _LEAST_USES or products * work < _LEAST_WORK:
            return "copying the vectors would take longer than it saves"
        return None

    def add(self, builder: Builder, tiling: Tiling) -> None:
        plain = builder.job
        builder.job = job = self._narrowed(plain)
        if job.has_scaled_copies:
            # These come from the row stats of all heads, which the redo's first kernel writes.
            needs_stats = (
                plain.problem.wanting(()) != plain.problem or job.operands.sinks is not None
            )
            copies.add_sample(builder, plain, has_redo=needs_stats and "d_out" in builder.buffers)
        given = set(builder.buffers)
        early = len(builder.launches)
        self.hopper.add(builder, tiling)
        own = [name for name in builder.buffers if name not in given]
        self._feed_copies(builder, early)
        if job.has_scaled_copies:
            self._add_redo(builder, plain, own)

    def _narrowed(self, job: Job) -> Job:
        # Scales need a known bound on the scores, and on what a score_mod makes of dS. A forward
        # pass follows its backward pass, since at huge logits the two must find the same bits.
        mod = job.score_mod_cost
        has_slope = mod and mod.has_slope and job.problem.residual_error_layout is not None
        if self.redo and job.problem.scale is not None and not has_slope:
            return copies.in_float16(job)
        return copies.in_bfloat16(job)

    def _feed_copies(self, builder: Builder, first: int) -> None:
        """Makes the launches from `first` on load copies, and puts what those need among them."""
        main, builder.launches = builder.launches[first:], builder.launches[:first]
        loaded = dict.fromkeys(x.buffer for launch in main for x in launch.maps if x)
        arrays = [x for x in loaded if x.removesuffix("_tangent") in copies.VECTORS]
        if any(getattr(x.kernel.config, "narrows_queries", False) for x in main):
            arrays.remove("query")
        copies.add_narrow(builder, arrays)
        names = {x: copies.name_of(x) for x in arrays}
        # A kernel finds a batch entry's place in a map from the array's record.
        records = {x: names[x] for x in arrays if copies.is_for_each_entry(builder.job, x)}
        first_load = next(x for x in main if x.maps)
        for launch in main:
            if launch is first_load and builder.job.has_scaled_copies:
                copies.add_judge(builder)
            reads_copies = launch.maps or isinstance(launch.kernel.config, RefineConfig)
            builder.launches.append(
                _with_tensors(_with_maps(launch, names), records) if reads_copies else launch
            )

    def _add_redo(self, builder: Builder, plain: Job, scratch: Sequence[str]) -> None:
        """The two families share the `scratch` that they lay out alike."""
        assert self.redo
        earlier = {name: builder.buffers.pop(name) for name in scratch}
        count = len(builder.launches)
        builder.job = dataclasses.replace(plain, redoes_heads=True)
        self.redo.add(builder, self.redo.tilings(plain)[0])
        builder.job = plain
        names = {
            name: name if builder.buffers.get(name) == buffer else f"sm90_{name}"
            for name, buffer in earlier.items()
        }
        builder.buffers |= {names[name]: buffer for name, buffer in earlier.items()}
        builder.launches[:count] = [_with_tensors(x, names) for x in builder.launches[:count]]


def _with_maps(launch: Launch, names: Mapping[str, str]) -> Launch:
    maps = (x and dataclasses.replace(x, buffer=names.get(x.buffer, x.buffer)) for x in launch.maps)
    return dataclasses.replace(launch, maps=tuple(maps))


def _with_tensors(launch: Launch, names: Mapping[str, str]) -> Launch:
    return dataclasses.replace(launch, tensors=tuple(x and names.get(x, x) for x in launch.tensors))


FORWARD = NarrowedPass(
    Family(forward.tilings, forward.add), Family(sm80_forward.tilings, sm80_forward.add)
)
BACKWARD = NarrowedPass(
    Family(key_tilings.tilings, backward.add),
    Family(sm80_backward.tilings, sm80_backward.add),
)
TANGENT = NarrowedPass(Family(tangent.tilings, tangent.add))
