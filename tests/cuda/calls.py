"""Calls given by shapes alone, and what they become for an NVIDIA GPU. None of this needs one."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp

import jax_sdpa
from jax_sdpa.cuda.runtime import device, ffi
from tests.harness import DIFFERENTIABLE


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape):
    return array(*shape, dtype=jnp.int32)


def dense(H=64, V=None, *, B=2, T=4096, S=None, N=16, K=16, dtype=jnp.bfloat16, **options):
    """The arguments of an `attention` call."""
    return {
        "query": array(B, T, N, H, dtype=dtype),
        "key": array(B, S or T, K, H, dtype=dtype),
        "value": array(B, S or T, K, V or H, dtype=dtype),
        **options,
    }


def paged(H=128, *, T=1, page_size=16, N=32, K=8, dtype=jnp.bfloat16, **options):
    """The arguments of a `paged_attention` call."""
    return {
        "query": array(4, T, N, H, dtype=dtype),
        "key_pages": array(4096, page_size, K, H, dtype=dtype),
        "value_pages": array(4096, page_size, K, H, dtype=dtype),
        "page_table": ints(4, 8192 // page_size),
        "key_value_seq_lengths": ints(4),
        **options,
    }


def ragged(H=128, *, total=2048, **options):
    return paged(H, **options) | {
        "query": array(total, options.get("N", 32), H),
        "query_starts": ints(5),
    }


def latent(N, **options):
    return paged(576, N=N, K=1, page_size=64, **options) | {"value_pages": None, "value_dim": 512}


def crowded(call, B=64):
    """A paged call with so many sequences that it looks for shared prefixes."""
    query, table = call["query"], call["page_table"]
    call = call | {"page_table": ints(B, table.shape[1]), "key_value_seq_lengths": ints(B)}
    if "query_starts" in call:
        return call | {"query_starts": ints(B + 1)}
    return call | {"query": query.update(shape=(B, *query.shape[1:]))}


def mxfp8(call):
    def quantised(x):
        scale = array(*x.shape[:-1], x.shape[-1] // 32, dtype=jnp.float8_e8m0fnu)
        return jax_sdpa.Quantized(x.update(dtype=jnp.float8_e4m3fn), scale)

    return call | {name: quantised(call[name]) for name in ("key_pages", "value_pages")}


def selected(call, G, picks, block=1, rows=1):
    *batch, queries, _, _ = call["query"].shape
    indices = ints(*batch, -(-queries // rows), G, picks)
    return call | {"selection": jax_sdpa.Selection(indices, block, rows)}


def top(call, **options):
    """The arguments of `top_keys` on the call's queries and keys."""
    own = {name.removesuffix("_pages"): x for name, x in call.items()}
    del own["value"]
    return own | {"k": 2048, "activation": "relu", **options}


def eight_bit(call, dtype=jnp.float8_e4m3fn, names=("key", "value"), per_token=True):
    """The call with those of its arrays quantised, paged or not."""

    def quantised(x):
        shape = (*x.shape[:-1], 1) if per_token else (x.shape[-2], 1)
        return jax_sdpa.Quantized(x.update(dtype=dtype), array(*shape, dtype=jnp.float32))

    chosen = (name for name, x in call.items() if name.removesuffix("_pages") in names and x)
    return call | {name: quantised(call[name]) for name in chosen}


def fp8(call):
    return eight_bit(call, names=("query", "key", "value"), per_token=False)


@dataclasses.dataclass
class Call:
    """A call's passes, as functions of its arrays."""

    arguments: dict

    @property
    def arrays(self):
        items = self.arguments.items()
        return {
            name: x
            for name, x in items
            if isinstance(x, jax.ShapeDtypeStruct | jax_sdpa.Quantized | jax_sdpa.Selection)
        }

    def forward(self, arrays):
        function = jax_sdpa.paged_attention if "page_table" in arrays else jax_sdpa.attention
        arguments = self.arguments | arrays
        if "k" in arguments:
            return jax_sdpa.top_keys(**arguments, implementation="cuda")[0]
        if "capture" in arguments:  # then "score_mod" makes the function from it
            arguments["score_mod"] = arguments["score_mod"](arguments.pop("capture"))
        return function(**arguments, implementation="cuda")

    def train(self, arrays):
        """The results, and the gradients when each result is its own cotangent."""
        primals = {name: arrays[name] for name in (*DIFFERENTIABLE, "capture") if name in arrays}
        results, pull_back = jax.vjp(lambda primals: self.forward(arrays | primals), primals)
        return results, pull_back(results)

    def jvp(self, arrays):
        """The results, and their tangents when each input is its own."""
        primals = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
        return jax.jvp(lambda primals: self.forward(arrays | primals), (primals,), (primals,))

    def second(self, arrays):
        """The same for `train`."""
        primals = {name: arrays[name] for name in (*DIFFERENTIABLE, "capture") if name in arrays}
        return jax.jvp(lambda primals: self.train(arrays | primals), (primals,), (primals,))


def lower(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def programs(function, arrays, target):
    """The Programs that the function runs on the target, in order. Nothing is compiled."""
    seen = []

    def record(program, inputs, target):
        seen.append(program)
        return ffi.call(ffi.TARGET_NAME, program, inputs)

    with (
        mock.patch.object(ffi, "run", record),
        mock.patch.object(device, "current_target", lambda: target),
    ):
        lower(function, arrays)
    return seen
