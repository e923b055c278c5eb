"""The plans of cards with 99 KB of shared memory, on the emulator and on any GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.cuda.runtime import device, ffi
from tests.harness import check, coin, inputs, normal

pytestmark = [pytest.mark.backends("sm80", "emulated-sm80"), pytest.mark.usefixtures("small_card")]

SHARED_BYTES = 99 << 10


@pytest.fixture
def small_card(backend):
    target = dataclasses.replace(device.current_target(), shared_bytes=SHARED_BYTES)
    run, sizes = ffi.run, []

    def recording_run(program, *args):
        sizes.extend(launch.shared_bytes for launch in program.launches)
        return run(program, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "current_target", lambda: target)
        patch.setattr(ffi, "run", recording_run)
        jax.clear_caches()
        yield
        jax.clear_caches()
    assert 0 < max(sizes) <= SHARED_BYTES


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("H", "V", "dtype"),
    [
        (128, 128, jnp.bfloat16),
        (184, 120, jnp.bfloat16),
        (256, 256, jnp.float16),
        (72, 104, np.float32),
        (256, 256, np.float32),
    ],
)
def test_head_dims(backend, H, V, dtype):
    call = inputs(133, 152, B=1, N=2, K=1, H=H, V=V, dtype=dtype)
    check(backend, **call, bias=normal((133, 152), dtype), is_causal=True)


def test_features(backend):
    ids = np.broadcast_to(np.arange(200, dtype=np.int32) // 75, (2, 200))
    check(
        backend,
        **inputs(200, N=2, K=1, H=128),
        mask=coin((200, 200), 0.9),
        segment_ids=ids,
        query_seq_lengths=np.array([200, 91]),
        logits_soft_cap=5.0,
        dropout_rate=0.25,
        dropout_key=jax.random.key(0),
        config=Config(deterministic=True),
    )
