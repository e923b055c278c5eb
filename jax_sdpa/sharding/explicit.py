"""Explicit mesh axes: the types say how arrays are split, so the call goes into a shard_map."""

from collections.abc import Hashable

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_sdpa.core.passes import Outputs, Pass
from jax_sdpa.core.problem import Problem, Sizes
from jax_sdpa.sharding import labels, shard
from jax_sdpa.sharding.labels import GROUP, HEADS, KEY_HEADS

MeshAxes = tuple[Hashable, ...]


def mesh_of(arguments: Pass) -> AbstractMesh | None:
    """The mesh, if any of these arrays has an Explicit axis in its type."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def run(run_pass: shard.RunPass, problem: Problem, arguments: Pass, mesh: AbstractMesh) -> Outputs:
    """Runs a pass on each device's batch entries and heads. Other split axes are gathered."""
    sizes = Sizes.of(arguments.operands)
    output_types = jax.tree.map(jax.typeof, arguments).output_types(problem)
    argument_labels = labels.of(problem, arguments.operands, arguments)
    output_labels = labels.of(problem, arguments.operands, output_types)
    axes = _assign_axes(jax.tree.map(jax.typeof, arguments), argument_labels, sizes)

    def mesh_axes(label: str) -> MeshAxes:
        return tuple(name for factor in labels.factors(label) for name in axes[factor])

    def spec(label: str) -> PartitionSpec:
        return PartitionSpec(*(mesh_axes(letter) or None for letter in label))

    def complete(partial: jax.Array, label: str) -> jax.Array:
        shared = mesh_axes(labels.summed(label, sizes))
        if not shared:
            return partial
        return jax.lax.psum(shard.widen(partial), shared).astype(partial.dtype)

    def on_device(shards: Pass, key_head_of: jax.Array) -> Outputs:
        sharers = jax.lax.axis_size(axes[GROUP])
        outputs = shard.run(run_pass, shards, key_head_of, sharers)
        return jax.tree.map(complete, outputs, output_labels)

    in_specs = jax.tree.map(spec, (argument_labels, HEADS))
    with jax.sharding.use_abstract_mesh(mesh):
        inputs = jax.reshard((arguments, shard.key_head_table(sizes)), in_specs)
        outputs = jax.shard_map(
            on_device,
            in_specs=in_specs,
            out_specs=jax.tree.map(spec, output_labels),
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*inputs)
        wanted = jax.tree.map(lambda leaf: NamedSharding(mesh, leaf.sharding.spec), output_types)
        return jax.reshard(outputs, wanted)


def _assign_axes(types: Pass, argument_labels: Pass, sizes: Sizes) -> dict[str, MeshAxes]:
    """The mesh axes that split each batch axis, the key heads and the groups."""
    wishes: list[tuple[str, MeshAxes]] = [
        (letter, entry if isinstance(entry, tuple) else (entry,))
        for x, label in zip(jax.tree.leaves(types), jax.tree.leaves(argument_labels), strict=True)
        for letter, entry in zip(label, x.sharding.spec, strict=False)
        if entry is not None and letter != labels.WHOLE
    ]
    # Where arrays disagree, the earlier one decides.
    found: dict[str, MeshAxes] = {}
    for letter, names in wishes:
        if not any(name in taken for name in names for taken in found.values()):
            found.setdefault(HEADS if letter == KEY_HEADS else letter, names)

    # Keys are split only as far as they come split: otherwise their gradient would need a gather.
    heads = found.get(HEADS, ())
    of_keys = next((names for letter, names in wishes if letter == KEY_HEADS), ())
    common = sum(heads[: index + 1] == of_keys[: index + 1] for index in range(len(heads)))
    batch = {letter: found.get(letter, ()) for letter in labels.batch_letters(sizes)}
    return {**batch, KEY_HEADS: heads[:common], GROUP: heads[common:]}
