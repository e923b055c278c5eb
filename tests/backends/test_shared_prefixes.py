"""Sequences whose page tables begin alike, on every back end."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.kernels.decode import sharing
from tests.harness import assert_accurate, assert_identical, jit, normal
from tests.steps import cache, check_paged, paginate, run_paged, step, unpack

quick, memcheck = pytest.mark.quick, pytest.mark.memcheck
on_gpu = pytest.mark.backends("gpu")
one_emulated = pytest.mark.backends("xla", "gpu", "emulated-sm90")

CAPACITY = 1152
# For each sequence: its length, the one whose table it begins with, and for how many keys. All but
# one share a system prompt, 3 and 6 a question too, and 1, 4 and 7 another, two of them for longer.
NESTED = [
    (700, None, 0),
    (1152, 0, 320),
    (333, None, 0),
    (901, 0, 320),
    (650, 1, 640),
    (321, 0, 320),
    (1000, 3, 896),
    (1100, 1, 1024),
]
NESTED_CUTS = [320, 1024, 0, 896, 640, 320, 896, 1024]


@pytest.fixture(autouse=True)
def cuts():
    """Lets small calls share, and collects how many keys each sequence of a call shared."""
    found, launch = [], passes._launch

    def recording(builder, inputs):
        outputs = launch(builder, inputs)
        if "prefix_plan" in outputs:
            count = builder.job.sizes.batch[0]
            words = outputs["prefix_plan"][4 + 4 * count :][: 2 * count : 2]
            jax.debug.callback(lambda x: found.append(x.tolist()), words)
        return outputs

    def latest():
        jax.effects_barrier()
        return found[-1] if found else None

    jax.clear_caches()
    with (
        mock.patch.object(sharing, "_LEAST_SAVED_BYTES", 0),
        mock.patch.object(passes, "_launch", recording),
    ):
        yield latest
    jax.clear_caches()


def forked(sequences, queries=1, page_size=16, capacity=CAPACITY, **shape):
    """The call for the oracle, and its pages. `queries` may be a list, which makes it ragged."""
    lengths = [length for length, _, _ in sequences]
    window = {x: shape.pop(x) for x in ["local_window_size"] if x in shape}
    full = cache(np.max(queries), capacity, [capacity] * len(lengths), **shape)
    if np.ndim(queries):
        call = step(list(zip(queries, lengths, strict=True)), capacity, **shape)
    else:
        call = cache(queries, capacity, lengths, **shape)
    call |= {name: full[name].copy() for name in ("key", "value")} | window
    for (b, (_, source, keys)), name in itertools.product(enumerate(sequences), ("key", "value")):
        if keys:
            call[name][b, :keys] = call[name][source, :keys]
    paged = paginate(call, page_size)
    table, own = paged["page_table"], paginate(full, page_size)["page_table"]
    for b, (_, source, keys) in enumerate(sequences):
        if keys:
            own[b, : keys // page_size] = own[source, : keys // page_size]
    first = np.arange(table.shape[1]) * page_size
    is_used = first < np.int32(lengths)[:, None]
    if window:
        is_used &= first + page_size > call["query_offset"][:, None] - call["local_window_size"]
    for name in ("key", "value"):  # NaN wherever no sequence has a key
        pool, vectors = paged[f"{name}_pages"], call[name]
        pool[:] = np.nan
        b, key = np.nonzero(is_used.repeat(page_size, 1) & (np.arange(capacity) < np.c_[lengths]))
        pool[own[b, key // page_size], key % page_size] = vectors[b, key]
    return call, paged | {"page_table": np.where(is_used, own, -1).astype(np.int32)}


def assert_shared(backend, cuts, expected):
    assert cuts() == (None if backend.kind == "xla" else expected)


@pytest.mark.parametrize(
    ("queries", "page_size"),
    [
        pytest.param(1, 16, marks=[quick, memcheck]),
        pytest.param(3, 1, marks=[memcheck, on_gpu]),
        pytest.param(16, 64, marks=on_gpu),
    ],
)
def test_nested_groups(backend, cuts, queries, page_size):
    lengthened = [
        (min(length + queries - 1, CAPACITY), source, keys) for length, source, keys in NESTED
    ]
    call, paged = forked(lengthened, queries, page_size)
    call["sinks"] = normal((4,), np.float32)
    check_paged(backend, call, paged)
    assert_shared(backend, cuts, NESTED_CUTS)


def test_one_program_serves_any_groups_in_any_order(backend, cuts):
    """No sharing, a later page but not the first, and a page that one has only partly filled."""
    unshared = [(length, None, 0) for length, _, _ in NESTED]
    partly = [(1000, None, 0), (603, 0, 608), (608, 0, 608), *unshared[3:]]
    attend = jit(lambda x: backend.paged_attention(**x, sinks=None, return_residual=True))

    def run(call, paged, expected, order=slice(None)):
        by_sequence = ("query", "page_table", "key_value_seq_lengths")
        found = jax.device_get(attend(paged | {x: paged[x][order] for x in by_sequence}))
        back = np.argsort(np.arange(8)[order])
        results = {"out": found[0][back], "residual": found[1][back]}
        assert_accurate(results, **call)
        assert_shared(backend, cuts, np.int32(expected)[order].tolist())
        return results

    run(*forked(unshared), [0] * 8)
    first = run(*forked(NESTED), NESTED_CUTS)
    run(*forked(NESTED), NESTED_CUTS, np.int32([7, 4, 2, 6, 5, 1, 0, 3]))
    run(*forked(partly), [592, 592, 592, 0, 0, 0, 0, 0])
    call, paged = forked([(900, None, 0), (800, 0, 768), *unshared[2:]])
    for name in ("key", "value"):
        call[name][1, :16] = call[name][2, :16]
    paged["page_table"][1, 0] = paged["page_table"][2, 0]
    run(call, paged, [0] * 8)
    assert_identical(run(*forked(NESTED), NESTED_CUTS), first)


@memcheck
def test_a_ragged_step_with_a_window_freed_pages_and_mods(backend, cuts):
    counts = [1, 2, 1, 0, 5, 1, 180, 3]
    call, paged = forked(NESTED, counts, N=6, local_window_size=600)
    slopes, periods = np.linspace(0, 0.02, 6, dtype=np.float32), np.arange(2, 10, dtype=np.int32)

    def functions(slopes, periods):
        return {
            "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i) + (i + j) % periods[b] / 4,
            "mask_mod": lambda b, h, i, j: (
                (j // 128 != 3) & ((j > 256) | (j % periods[b] != i % 2))
            ),
        }

    b, h, row, j = np.ogrid[:8, :6, :180, :CAPACITY]
    indices, on_host = (b, h, row + call["query_offset"][b], j), functions(slopes, periods)
    call["bias"] = np.float32(on_host["score_mod"](0, *indices))
    call["mask"] = on_host["mask_mod"](*indices)
    check_paged(backend, call, paged, **functions(*map(jnp.asarray, (slopes, periods))))
    assert_shared(backend, cuts, [320, 1024, 0, 0, 640, 320, 0, 1024])


@memcheck
@on_gpu
def test_a_ragged_step_of_draft_tokens(backend, cuts):
    call, paged = forked(NESTED, [9, 16, 1, 5, 10, 1, 12, 15])
    check_paged(backend, call, paged)
    assert_shared(backend, cuts, [320, 1024, 0, 896, 640, 320, 896, 1024])


@one_emulated
def test_a_missing_page_spoils_those_who_share_it(backend, cuts):
    _, paged = forked(NESTED)
    whole = run_paged(backend, paged)
    paged["page_table"][[1, 4, 7], 30] = -1
    found = run_paged(backend, paged)
    assert np.isnan(np.float32(found["out"][[1, 4, 7]])).all()
    others = [0, 2, 3, 5, 6]
    assert_identical(*({name: x[others] for name, x in y.items()} for y in (found, whole)))
    assert_shared(backend, cuts, NESTED_CUTS)


@on_gpu
@pytest.mark.parametrize(
    ("N", "K", "H", "dtype", "options"),
    [
        (28, 4, 128, "bfloat16", {"local_window_size": 1100, "logits_soft_cap": 5.0}),
        (3, 3, 72, "float16", {"scale": -0.1}),
        (2, 2, 64, "bfloat16", {"local_window_size": 1100}),
        (48, 1, 256, "bfloat16", {}),
        (8, 1, 512, "bfloat16", {}),
        (4, 2, 64, "bfloat16", {"is_causal": False}),
        pytest.param(4, 2, 64, "float32", {}, marks=pytest.mark.backends("sm80")),
    ],
)
def test_heads_and_dtypes(backend, cuts, N, K, H, dtype, options):
    call, paged = forked(NESTED, N=N, K=K, H=H, dtype=jnp.dtype(dtype))
    check_paged(backend, call | options, paged, is_causal=options.get("is_causal"))
    assert_shared(backend, cuts, NESTED_CUTS)


@memcheck
@one_emulated
def test_a_latent_cache(backend, cuts):
    call, paged = forked(NESTED, page_size=64, N=16, K=1, H=576, V=512)
    call["value"] = call["key"][..., :512]
    check_paged(backend, call, paged | {"value_pages": None}, value_dim=512)
    assert_shared(backend, cuts, NESTED_CUTS)


@on_gpu
@pytest.mark.parametrize(("dtype", "axis"), [("int8", -1), ("float8_e4m3fn", (0, 1, 3))])
def test_an_eight_bit_cache(backend, cuts, dtype, axis):
    call, paged = forked(NESTED, 2 * [1, 1, 1, 1], H=128)
    for name in ("key", "value"):
        pool = jax_sdpa.quantize(np.nan_to_num(paged[f"{name}_pages"]), dtype, axis)
        paged[f"{name}_pages"] = pool
        widened = np.float32(pool.values) * np.asarray(pool.scale)
        call[name] = widened[paged["page_table"]].reshape(call[name].shape)
    assert_accurate(unpack(run_paged(backend, paged), call), **call)
    assert_shared(backend, cuts, NESTED_CUTS)


@on_gpu
@pytest.mark.parametrize(("count", "capacity"), [(40, 16384), (700, 2048), (2048, 1024)])
def test_a_random_tree(backend, cuts, count, capacity):
    """With more stretches than there is scratch for, short ones are left to their members."""
    rng, sequences = np.random.default_rng(count), [(capacity, None, 0)]
    for b in range(1, count):
        source = b - 1 if count < 100 else int(rng.integers(b))
        keys = 384 * b if count < 100 else 16 * int(rng.integers(sequences[source][0] // 16 + 1))
        sequences.append((int(rng.integers(max(keys, 1), capacity + 1)), source, keys))
    call, paged = forked(sequences, capacity=capacity, N=2, K=1, H=16)
    check_paged(backend, call, paged)
    assert sum(cuts()) > 0.6 * sum(keys for _, _, keys in sequences)


@on_gpu
def test_batch_invariance_keeps_its_bits(backend, cuts):
    call, paged = forked(NESTED)
    config = Config(batch_invariant=True)
    found = run_paged(backend, paged, config=config)
    assert cuts() is None
    assert_identical(found, run_paged(backend, paginate(call, 16), config=config))


@on_gpu
@pytest.mark.parametrize(
    "config", [Config(), Config(pack_gqa=False, block_q=16)], ids=["", "unpacked"]
)
def test_a_traced_window(backend, cuts, config):
    call, paged = forked(
        [(x + 8 * (x < 1100), *rest) for x, *rest in NESTED], 5, N=14, local_window_size=700
    )
    found = run_paged(backend, paged | {"local_window_size": np.int32(700)}, config=config)
    assert_accurate(found, **call)
    assert_shared(backend, cuts, NESTED_CUTS)
