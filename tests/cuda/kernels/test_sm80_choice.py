"""Which calls take the sm80 kernels, and that each has a plan that fits its card."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa import Config
from jax_sdpa.core.cards import Target
from jax_sdpa.core.entry import BadConfig, Unsupported
from jax_sdpa.core.operands import Operands
from jax_sdpa.core.problem import Problem
from jax_sdpa.cuda.runtime import device
from tests.cuda.calls import Call, array, dense, programs
from tests.cuda.jobs import job_for, plans_of
from tests.harness import inputs

SMALL_CARD = Target("L4", (8, 9), 58, 101376)


def default_plan(problem, operands, target):
    return plans_of(job_for(problem, operands, target))[0]


def chosen(target, dtype, config=None):
    vectors = [array(2, 1024, 8, 64, dtype=dtype)] * 3
    return default_plan(Problem(0.125, config=config or Config()), Operands(*vectors), target)


@pytest.mark.parametrize(
    ("capability", "dtype", "family"),
    [
        *((x, jnp.bfloat16, "sm80") for x in [(8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0)]),
        ((9, 0), jnp.bfloat16, "sm90"),
        ((9, 0), jnp.float16, "sm90"),
        ((9, 0), jnp.float32, "sm90"),
    ],
)
def test_family_follows_capability_and_dtype(capability, dtype, family):
    result = chosen(dataclasses.replace(device.H100, capability=capability), dtype)
    assert (result.forward.kernel, result.backward.kernel) == (family, family)


def test_config_asks_for_a_family():
    assert chosen(device.H100, jnp.bfloat16, Config(kernel="sm80")).forward.kernel == "sm80"
    with pytest.raises(BadConfig, match=r"L4 has compute capability 8\.9"):
        chosen(SMALL_CARD, jnp.bfloat16, Config(kernel="sm90"))
    with pytest.raises(BadConfig, match="cannot be honoured"):
        chosen(device.H100, jnp.float32, Config(kernel="sm90", batch_invariant=True))


def test_older_card_is_refused_with_the_reason():
    with pytest.raises(Unsupported, match=r"T4 has compute capability 7\.5"):
        chosen(Target("T4", (7, 5), 40, 65536), jnp.float16)


def test_rows_too_far_apart_for_32_bit_offsets_are_refused():
    vectors = [array(1, 128, 1 << 15, 256)] * 3
    with pytest.raises(Unsupported, match="32768 heads of one token"):
        default_plan(Problem(1.0), Operands(*vectors), SMALL_CARD)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_every_head_dim_has_a_plan_in_99_kb(dtype):
    bias = array(1, 8, 1024, 1024, dtype=jnp.float32)
    for dims in itertools.product(range(8, 257, 8), (8, 136, 256)):
        query, value = (array(2, 1024, 8, dim, dtype=dtype) for dim in dims)
        result = default_plan(Problem(1.0), Operands(query, query, value, bias), SMALL_CARD)
        assert result.backward.kernel == "sm80"
    call = Call(dense(256, bias=array(1, 16, 4096, 4096, dtype=jnp.float32), dtype=dtype))
    launches = [x for y in programs(call.train, call.arrays, SMALL_CARD) for x in y.launches]
    assert len(launches) == 5 + (dtype == jnp.float32)  # with refine_delta.cu
    assert max(launch.shared_bytes for launch in launches) <= SMALL_CARD.shared_bytes


@pytest.mark.backends("gpu", "emulated-sm80")
def test_tf32_rounds_to_nearest(backend):
    call = inputs(130, B=1, dtype=np.float32)
    # Three quarters of the way from 1 to the next TF32 number, in every dot product's one term.
    given, rounded = 1 + 3 * 2.0**-12, 1 + 2.0**-10
    call = {name: np.zeros_like(x) for name, x in call.items()}
    call["query"][..., 0] = call["key"][..., 0] = call["value"][...] = given
    out, residual = backend.attention(**call, scale=1.0, return_residual=True)
    np.testing.assert_allclose(out, rounded, rtol=1e-5)
    np.testing.assert_allclose(residual, rounded**2 + np.log(130), rtol=1e-5)
