"""The XLA path's cost: memory linear in length, and no work on hidden blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_sdpa import Quantized
from jax_sdpa.api.arguments import to_operands
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.operands import Results
from jax_sdpa.core.problem import Sizes
from jax_sdpa.xla import passes
from jax_sdpa.xla.blocks import axes_of
from jax_sdpa.xla.scores import Scorer
from tests.harness import (
    Backend,
    assert_accurate,
    check,
    coin,
    cotangents,
    inputs,
    jit,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("on_cpu")
XLA = Backend("xla")


def scratch_bytes(length):
    call = inputs(length, B=1, N=2, K=1, H=16, dtype=np.float32)
    call |= {"mask": coin((1, 1, 1, length)), "bias": np.zeros((2, 1, length), np.float32)}
    call |= {"segment_ids": np.zeros((1, length), np.int32), "dropout_key": jax.random.key(0)}
    run = with_gradients(XLA.attention, call | {"is_causal": True, "dropout_rate": 0.1})
    return jit(run).lower(call, **cotangents(call)).compile().memory_analysis().temp_size_in_bytes


def test_memory_is_linear_in_length():
    """That covers both passes, and a mask and a bias that broadcast along the queries."""
    short, long = scratch_bytes(8192), scratch_bytes(65536)
    assert long <= 8 * short
    assert long < 65536**2 / 64


def test_decode_does_not_copy_the_cache():
    call = inputs(1, 16384, B=1, dtype=np.float32) | {"key_value_seq_lengths": np.int32([100])}
    compiled = jit(lambda call: XLA.attention(**call)).lower(call).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < call["key"].nbytes / 4


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16])
def test_a_paged_call_does_not_copy_the_pool(dtype):
    pool = jax.ShapeDtypeStruct((4096, 16, 2, 64), dtype)
    scale = jax.ShapeDtypeStruct((4096, 16, 2, 1), np.float32)
    pool = pool if dtype == jnp.bfloat16 else Quantized(pool, scale)
    table, lengths = np.zeros((2, 16), np.int32), np.int32([9, 200])
    lowered = jit(XLA.paged_attention).lower(inputs(1)["query"], pool, pool, table, lengths)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * scale.size


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"is_causal": True}, 8 * 9 // 2),
        ({"local_window_size": (64, 0), "query_offset": np.int32(-64)}, 2 * 7 - 1),
        ({"query_seq_lengths": np.int32([65]), "key_value_seq_lengths": np.int32([192])}, 2 * 3),
        ({"segment_ids": np.arange(512)[None] // 128}, 4 * 2 * 2),
        ({"mask": np.eye(512, k=64, dtype=bool)}, 7),
        ({"mask_mod": lambda b, h, i, j: (j < 4) | (i // 64 == j // 64)}, 8 + 7),
        ({"mask_mod": lambda b, h, i, j: (i < 64) & (lax.lgamma(j + 2.0) < 9)}, 1),
    ],
    ids=["causal", "window", "lengths", "segments", "mask", "mask_mod", "mask_mod for XLA alone"],
)
def test_hidden_blocks_are_skipped(monkeypatch, options, blocks):
    assert scores_computed(monkeypatch, 512, options) == 2 * blocks * 64**2


def test_a_mask_mod_that_hides_97_percent_leaves_an_eighth_of_the_work(monkeypatch):
    options = {"mask_mod": lambda b, h, i, j: abs(i - j) <= 30}
    assert scores_computed(monkeypatch, 2048, options) <= 2 * 2048**2 / 8


def scores_computed(monkeypatch, length, options):
    """By the forward and backward passes together."""
    visited, scores = [], Scorer.scores

    def counted(self, query, key, rows, keys):
        jax.debug.callback(lambda *_: visited.append(rows.size * keys.size), rows.start, keys.start)
        return scores(self, query, key, rows, keys)

    monkeypatch.setattr(Scorer, "scores", counted)

    # A callback cannot be added while lowering, so the back end is called as a function.
    @jit
    def both_passes():
        problem, arguments = check_call(**inputs(length, B=1, N=1, K=1, H=8), **options)
        operands = to_operands(problem, jax.tree.map(jnp.asarray, arguments))
        results = passes.forward(problem, False, operands)
        return passes.backward(problem, False, operands, results, Results(results.out))

    jax.block_until_ready(both_passes())
    jax.effects_barrier()
    return sum(visited)


@pytest.mark.parametrize("search_blocks", [1, 2])
def test_blocks_that_start_anywhere_count_each_key_once(monkeypatch, search_blocks):
    """The stripes start inside blocks, end inside others, and reach the ragged last one."""

    def searching(*arguments):
        return [dataclasses.replace(x, search_blocks=search_blocks) for x in axes_of(*arguments)]

    monkeypatch.setattr("jax_sdpa.xla.scores.axes_of", searching)

    def stripes(b, h, i, j):
        return (j + i // 64 * 30 + h * 3 + b) % 110 > 75

    def attention(mask, **call):
        return XLA.attention(**call, mask_mod=stripes)

    mask = stripes(*np.ogrid[:2, :4, :150, :300])
    check(XLA, attention=attention, mask=mask, **inputs(150, 300, H=8, dtype=np.float32))


def test_strict_numpy_promotion():
    call = inputs(70, H=8) | {"bias": np.zeros(70, np.float32), "sinks": np.zeros(4, np.float32)}
    call |= {"scale": np.float32(0.3), "query_seq_lengths": np.uint8([70, 5]), "is_causal": True}
    call |= {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check(XLA, **call)


@pytest.mark.parametrize("shapes", ["b, 70, _, _", "b, t, _, _"])
def test_export_with_symbolic_shapes(shapes):
    call = inputs(70, H=8)
    run, given = with_gradients(XLA.attention, call | {"is_causal": True}), cotangents(call)
    specs = jax.export.symbolic_args_specs((call, given["d_out"]), shapes)
    results = jax.export.export(jax.jit(run))(*specs).call(call, given["d_out"])
    assert_accurate(results, **call, is_causal=True, d_out=given["d_out"])


def test_an_accelerator_gets_larger_blocks_where_there_are_few_heads():
    def block(heads, on_accelerator):
        sizes = Sizes((2,), 16384, 16384, heads, 1, 512, 512)
        return axes_of(sizes, on_accelerator)[0].block_size

    assert (block(1, False), block(1, True), block(8, True), block(64, True)) == (
        512,
        4096,
        1024,
        512,
    )
