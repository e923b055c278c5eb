"""Random shapes, dtypes and mixes of features on every back end. `--examples N` draws more."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from jax_sdpa import Config
from tests.harness import check, coin, inputs, normal, poison

# Nearly every example on a kernel back end compiles new variants.
EXAMPLES = {"xla": 10, "emulated": 6, "gpu": 4}

lengths = st.sampled_from([77, 1, 2, 16, 63, 64, 65, 127, 128, 129, 257]) | st.integers(1, 300)


def broadcast_shapes(shape):
    return st.tuples(*(st.sampled_from([size, 1]) for size in shape))


def int_arrays(size, low, high):
    return st.lists(st.integers(low, high), min_size=size, max_size=size).map(np.int32)


@st.composite
def segments(draw, B, T, S):
    """Runs of ids that need not be sorted or distinct."""
    run, ids = draw(st.integers(1, 150)), draw(int_arrays(5, -1, 2))
    return tuple(ids[(np.arange(n) // run + np.arange(B)[:, None]) % 5] for n in (T, S))


@st.composite
def calls(draw, dtypes):
    B, K, group = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.sampled_from([2, 1, 7]))
    T, S, N = draw(lengths), draw(lengths), K * group
    H = draw(st.sampled_from([64, 128]) | st.integers(1, 256))
    V = draw(st.just(H) | st.integers(1, 256))
    shape = {"T": T, "S": S, "B": B, "N": N, "K": K, "H": H, "V": V}
    shape |= {"dtype": draw(st.sampled_from(dtypes)), "seed": draw(st.integers(0, 999))}
    scores, bound = broadcast_shapes((B, N, T, S)), st.integers(-20, 200)
    features = {
        "is_causal": st.just(True),
        "local_window_size": st.tuples(bound, bound),
        "query_offset": st.just(S - T) | st.integers(-T, S) | int_arrays(B, -T, S),
        "query_seq_lengths": int_arrays(B, 0, T + 1).map(lambda x: T - x),
        "key_value_seq_lengths": int_arrays(B, 0, S + 1).map(lambda x: S - x),
        "segment_ids": segments(B, T, S),
        "mask": scores.map(lambda shape: coin(shape, 0.8)),
        "bias": st.builds(normal, scores, st.sampled_from([np.float32, shape["dtype"]])),
        "scale": st.sampled_from([0.1, np.float32(0.15), -0.1]),
        "logits_soft_cap": st.sampled_from([2.0, 30.0]),
        "sinks": st.just(normal((N,), np.float32)),
        "dropout_rate": st.sampled_from([0.1, 0.5]),
        "residual_layout": st.permutations("BTN").map("".join),
        "config": st.builds(
            Config,
            pack_gqa=st.sampled_from([None, False, True]),
            num_splits=st.sampled_from([None, 1, 2]),
            deterministic=st.booleans(),
        ),
    }
    return shape, {name: draw(values) for name, values in features.items() if draw(st.booleans())}


def test_any_call_matches_the_oracle(backend, property_settings):
    dtypes = [jnp.bfloat16, jnp.float16] + [jnp.float32] * (backend.name != "emulated-sm90")

    @property_settings(EXAMPLES[backend.kind])
    @given(calls(dtypes))
    def holds(drawn):
        shape, options = drawn
        if backend.family == "sm90" and max(shape["H"], shape["V"]) > 128:
            assume(shape["dtype"] != jnp.float32 or not hasattr(options.get("scale"), "dtype"))
        call = inputs(**shape) | options | {"dropout_key": jax.random.key(shape["seed"])}
        if "query_seq_lengths" in call:
            call["query"] = poison(call["query"], call["query_seq_lengths"])
        if "key_value_seq_lengths" in call:
            call |= {x: poison(call[x], call["key_value_seq_lengths"]) for x in ("key", "value")}
        check(backend, **call)

    holds()
