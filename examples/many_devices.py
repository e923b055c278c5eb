"""Trains a small language model with data, tensor and context parallelism at once.

It uses eight accelerators if there are that many, and otherwise eight CPU devices. The same steps
run on one device too, and their losses are printed side by side.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import AxisType

import jax_sdpa
from examples import transformer

MESH = {"data": 2, "context": 2, "model": 2}
SHAPE = transformer.Shape(
    vocabulary=64, layers=1, width=64, hidden=128, heads=4, kv_heads=2, head_dim=16, dtype="float32"
)
BATCH, LENGTH, STEPS, LEARNING_RATE = 4, 64, 4, 0.5

# Matrices are [outputs, inputs]. Splitting these by their outputs splits the heads and the MLP.
WEIGHT_SPECS = dict.fromkeys(("query", "key", "value", "gate", "up"), P("model"))
WEIGHT_SPECS |= dict.fromkeys(("out", "down"), P(None, "model"))


def attend_on_mesh(query, key, value, batch, cache):
    out = jax_sdpa.context_parallel_attention(
        query,
        key,
        value,
        axis_name="context",
        strategy="ring",
        token_order="zigzag",
        is_causal=True,
        segment_ids=batch.segments,
    )
    return out, cache


def attend_on_one_device(query, key, value, batch, cache):
    return jax_sdpa.attention(query, key, value, is_causal=True, segment_ids=batch.segments), cache


@functools.partial(jax.jit, static_argnums=0)
def step(attend, weights, batch, targets):
    def loss_of(weights):
        logits, _ = transformer.forward(SHAPE, attend, weights, batch)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda x, dx: x - LEARNING_RATE * dx, weights, gradients), loss


def train(attend, weights, batch, targets) -> list[float]:
    losses = []
    for _ in range(STEPS):
        weights, loss = step(attend, weights, batch, targets)
        losses.append(float(loss))
    return losses


def counting_task() -> tuple[transformer.Batch, np.ndarray]:
    """Rows of two documents that count upwards, and each token's successor."""
    positions = np.tile(np.arange(LENGTH), (BATCH, 1))
    tokens = (positions + 5 * np.arange(BATCH)[:, None]) % SHAPE.vocabulary
    return transformer.Batch(tokens, positions, positions // 40), (tokens + 1) % SHAPE.vocabulary


def compare(devices) -> tuple[list[float], list[float]]:
    """The loss at each step on the mesh, and on one device."""
    mesh = jax.make_mesh(tuple(MESH.values()), tuple(MESH), (AxisType.Auto,) * 3, devices=devices)
    weights, data = transformer.random_weights(SHAPE), counting_task()

    def place(path, x):
        return jax.device_put(x, NamedSharding(mesh, WEIGHT_SPECS.get(path[-1].key, P())))

    # Only attention looks across tokens. So tokens, positions and targets are reordered once, on
    # the host, and nothing is ever put back.
    reordered = jax.tree.map(lambda x: jax_sdpa.zigzag(x, MESH["context"]), data)
    with jax.set_mesh(mesh):
        shards = jax.device_put(reordered, P("data", "context"))
        on_mesh = train(attend_on_mesh, jax.tree.map_with_path(place, weights), *shards)
    return on_mesh, train(attend_on_one_device, *jax.device_put((weights, *data), devices[0]))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices()[:8] if jax.device_count() >= 8 else jax.devices("cpu")
    print(f"Mesh {MESH} of {devices[0].device_kind} devices.\nstep  on the mesh  on one device")
    for index, (on_mesh, alone) in enumerate(zip(*compare(devices), strict=True)):
        print(f"{index:4}  {on_mesh:11.5f}  {alone:13.5f}")


if __name__ == "__main__":
    main()
