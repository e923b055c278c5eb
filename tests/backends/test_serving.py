"""Ragged steps, and many queries over pages, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as tpu

import jax_sdpa
from jax_sdpa import Config
from tests.harness import assert_accurate, assert_identical, check, inputs, jit, normal
from tests.steps import cache, check_paged, paginate, run_paged, step, unpack

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
not_emulated = pytest.mark.backends("xla", "gpu")
on_kernels = pytest.mark.backends("gpu", "emulated")
one_emulated = pytest.mark.backends("xla", "gpu", "emulated-sm90")

# A chunk, a decode, an idle slot, a fresh prompt, draft tokens, and more queries than keys.
MIXED = [(70, 333), (1, 384), (0, 100), (150, 150), (8, 201), (1, 1), (12, 5), (2, 0)]


@pytest.mark.parametrize(
    "page_size",
    [
        pytest.param(16, marks=[quick, memcheck]),
        pytest.param(1, marks=[memcheck, one_emulated]),
        *(pytest.param(size, marks=not_emulated) for size in (6, 24, 192)),
    ],
)
def test_mixed_step(backend, page_size):
    call = step(MIXED, 384)
    check_paged(backend, call, paginate(call, page_size))


@memcheck
@pytest.mark.parametrize("requests", [[(40, 3000), (1, 9)], [(9, 1500), (9, 3072)]], ids=str)
def test_a_short_chunk_over_a_long_prefix(backend, requests):
    call = step(requests, 3072, N=2, K=1)
    check_paged(backend, call, paginate(call, 64))


@not_emulated
@pytest.mark.parametrize(
    ("N", "K", "H", "dtype"),
    [
        (28, 4, 128, "bfloat16"),
        (3, 3, 72, "float16"),
        (48, 1, 256, "bfloat16"),
        pytest.param(4, 2, 64, "float32", marks=pytest.mark.backends("xla", "sm80")),
    ],
)
def test_heads_and_dtypes(backend, N, K, H, dtype):
    call = step(MIXED, 384, N=N, K=K, H=H, dtype=jnp.dtype(dtype))
    check_paged(backend, call, paginate(call, 32))


@not_emulated
def test_hundreds_of_sequences(backend):
    rng = np.random.default_rng(0)
    call = step(np.stack([rng.choice([0, 1, 1, 2, 20], 600), rng.integers(0, 65, 600)], 1), 64)
    check_paged(backend, call, paginate(call, 16))


@memcheck
@pytest.mark.backends("sm90", "emulated-sm90")
def test_short_sequences_beside_enough_long_ones_run_on_the_forward_kernel(backend, monkeypatch):
    from jax_sdpa.cuda.kernels.decode import launch
    from jax_sdpa.cuda.runtime import device

    copies = -(-device.current_target().multiprocessors // 4)
    call = step([*MIXED, (150, 384)] * copies, 384)
    monkeypatch.setattr(launch, "add_all", lambda *_: None)
    jax.clear_caches()
    check_paged(backend, call, paginate(call, 16))
    jax.clear_caches()


@memcheck
@pytest.mark.parametrize("page_size", [8, pytest.param(3, marks=not_emulated)])
def test_window_cap_and_sinks_with_freed_pages(backend, page_size):
    call = step(MIXED, 384) | {"local_window_size": 37, "logits_soft_cap": 5.0, "scale": 0.3}
    call["sinks"] = normal((4,), np.float32)
    check_paged(backend, call, paginate(call, page_size))


@not_emulated
def test_a_traced_window(backend):
    call = step(MIXED, 384) | {"local_window_size": 37}
    paged = paginate(call, 16) | {"local_window_size": np.int32(37)}
    assert_accurate(unpack(run_paged(backend, paged), call), **call)


def test_mods_get_the_sequence_and_its_positions(backend):
    call = step(MIXED, 384) | {"local_window_size": 150}
    slopes, periods = np.float32([0.1, 0.02, 0.3, 0]), np.arange(2, 10, dtype=np.int32)

    def functions(slopes, periods):
        return {
            "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i),
            "mask_mod": lambda b, h, i, j: (i + j) % periods[b] != 0,
        }

    b, h, row, j = np.ogrid[:8, :4, :150, :384]
    indices, on_host = (b, h, row + call["query_offset"][b], j), functions(slopes, periods)
    call["bias"] = np.float32(on_host["score_mod"](0, *indices))
    call["mask"] = on_host["mask_mod"](*indices)
    check_paged(
        backend, call, paginate(call, 16), **functions(*map(jnp.asarray, (slopes, periods)))
    )


@not_emulated
def test_a_draft_tree(backend):
    call, parents = step([(5, 300), (1, 77), (5, 41)], 384), np.int32([-1, 0, 0, 1, 2])
    call["mask"] = np.ones((3, 1, 5, 384), bool)
    for b in (0, 2):
        draft = call["mask"][b, 0, :, call["query_offset"][b] :]
        draft[2, 1] = draft[3, 2] = draft[4, 1] = draft[4, 3] = False
    tree = jax_sdpa.mods.draft_tree(parents, call["query_offset"])
    check_paged(backend, call, paginate(call, 16), mask_mod=tree)


@memcheck
def test_starts_out_of_order_or_range_are_clamped(backend):
    call = step([(70, 333), (0, 384), (0, 100), (150, 150), (0, 5), (3, 201), (0, 1), (0, 7)], 384)
    paged = paginate(call, 16)
    nan = paged["query"][-3:]
    paged["query"] = np.concatenate([nan, paged["query"][:-3]])
    paged["query_starts"] = np.int32([3, 73, 40, -(2**31), 223, 0, 2**31 - 1, 10, 2**31 - 1])
    results = {name: np.roll(x, -3, 0) for name, x in run_paged(backend, paged).items()}
    assert_accurate(unpack(results, call), **call)


def test_a_step_with_no_queries(backend):
    paged = paginate(step(MIXED, 384), 16) | {"query_starts": np.zeros(9, np.int32)}
    results = run_paged(backend, paged)
    np.testing.assert_array_equal(np.float32(results["out"]), 0)
    np.testing.assert_array_equal(results["residual"], -np.inf)


@one_emulated
def test_under_vmap(backend):
    paged = paginate(step(MIXED, 384), 16)
    other = np.int32([0, 1, 2, 60, 61, 90, 91, 92, 92])

    def attend(starts):
        return backend.paged_attention(**paged | {"query_starts": starts})

    starts = np.stack([paged["query_starts"], other])
    assert_identical(list(jit(jax.vmap(attend))(starts)), list(map(jit(attend), starts)))


@memcheck
@pytest.mark.backends("gpu", "emulated-sm90")
@pytest.mark.parametrize("num_splits", [None, 5])
def test_rows_that_split_their_keys_on_the_forward_kernel(backend, num_splits):
    call, config = cache(40, 3072, [2931], N=2, K=1), Config(num_splits=num_splits)
    plan = jax_sdpa.explain(**call, **backend.options(config)).details
    assert plan["splits"] > 1
    assert plan["kernel"] == {"sm90": "sm90", "sm80": "decode"}[backend.family]
    check(backend, **call, config=config, sinks=normal((2,), np.float32), gradients=False)
    check_paged(backend, call, paginate(call, 16), config=config)


@pytest.mark.backends("sm90", "emulated-sm90")
def test_only_the_last_round_of_tiles_is_split(backend):
    from jax_sdpa.cuda.runtime import device

    heads = device.current_target().multiprocessors + 1
    call = inputs(100, 4000, B=1, N=heads, K=heads, H=16)
    assert jax_sdpa.explain(**call, **backend.options()).details["splits"] > 1
    check(backend, **call, gradients=False)


@pytest.mark.parametrize(
    ("H", "dtype", "options"),
    [
        pytest.param(64, "bfloat16", {"sm_scale": 0.1}, marks=memcheck),
        *(
            pytest.param(*case, marks=not_emulated)
            for case in [
                (72, "bfloat16", {"sm_scale": 0.1, "sliding_window": 9, "soft_cap": 3.0}),
                (12, "bfloat16", {"k_scale": 0.25, "v_scale": 3.0, "num_queries_per_block": 8}),
                (128, "float8_e4m3fn", {"sm_scale": 0.2, "k_scale": 0.5, "v_scale": 0.25}),
            ]
        ),
    ],
)
def test_ragged_paged_attention_agrees_with_jaxs_reference(backend, H, dtype, options):
    q, pool = normal((100, 4, H)), normal((40, 16, 4, H), jnp.dtype(dtype))
    table = np.random.default_rng(0).permutation(40).astype(np.int32).reshape(5, 8)
    rest = np.int32([128, 33, 70, 99, -4]), table, np.int32([0, 1, 21, 91, 95, 7]), np.int32([3])
    found = jit(lambda *x: jax_sdpa.ragged_paged_attention(*x, **options, **backend.options()))(
        q, pool, *rest
    )
    options = {name: x for name, x in options.items() if not name.startswith("num_")}
    with jax.default_device(jax.devices("cpu")[0]):
        expected = tpu.ref_ragged_paged_attention(np.float32(q), np.float32(pool), *rest, **options)
    assert (found.shape, found.dtype) == (q.shape, q.dtype)
    np.testing.assert_allclose(np.float32(found[:91]), expected, atol=2**-7 * abs(expected).max())
    np.testing.assert_array_equal(np.float32(found[91:]), 0)


@pytest.mark.parametrize("ragged", [False, True])
def test_pages_that_are_not_causal(backend, ragged):
    call = step(MIXED, 384) if ragged else cache(3, 384, [384, 77])
    check_paged(backend, call | {"is_causal": False}, paginate(call, 16), is_causal=False)
