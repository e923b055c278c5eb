"""XLA:GPU compiles the CUDA path for H100s, with no driver. test_processes.py runs this."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.experimental import topologies

import jax_sdpa
from jax_sdpa.cuda.runtime import compiler, ffi
from tests.cuda import placement
from tests.released import test_promises
from tests.sharding import support
from tests.sharding.support import collectives

CARD = (pathlib.Path(__file__).parent / "h100.txtpb").read_text()
BOTH = P("data", None, "model")
BY_SEQUENCE = dict.fromkeys(("query", "key"), P(None, "context"))


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    """The compile gate does that."""
    blank = compiler.Compiled(b"code", "")
    monkeypatch.setattr(
        compiler, "compile_kernels", lambda kernels, _: dict.fromkeys(kernels, blank)
    )


@functools.cache
def devices():
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=CARD, topology="1x1x8"
    ).devices


def shapes(batch, length, key_heads, **others):
    def array(*shape, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype)

    rows, keys = array(batch, length, 32, 128), array(batch, length, key_heads, 128)
    arrays = {"query": rows, "key": keys, "value": keys, "d_out": rows}
    arrays["d_residual"] = array(batch, length, 32, dtype=jnp.float32)
    return arrays | {name: array(*shape, dtype=dtype) for name, (shape, dtype) in others.items()}


def compile_both(attention, mesh, specs, arrays):
    attention = functools.partial(attention, is_causal=True, implementation="cuda")
    return support.compile_sharded(attention, mesh, specs, arrays)


def launches(compiled):
    """The types of each kernel launch's operands."""
    calls = (x for x in compiled.as_text().splitlines() if f'"{ffi.TARGET_NAME}"' in x)
    operands = (re.search(r"operand_layout_constraints=\{(.*?\})\}", x)[1] for x in calls)
    return [re.findall(r"\w+\[[\d,]*\]", x) for x in operands]


@pytest.mark.parametrize("kinds", ["AA", "EE", "EA"])
def test_batch_and_heads_need_no_communication_and_no_copies(kinds):
    mesh = support.make_mesh(kinds, devices(), data=2, model=4)
    specs = {"query": BOTH, "key": BOTH}
    compiled = compile_both(jax_sdpa.attention, mesh, specs, shapes(4, 4096, 8))
    own = ["bf16[2,4096,8,128]", "bf16[2,4096,2,128]", "bf16[2,4096,2,128]"]
    assert [operands[:3] for operands in launches(compiled)] == [own, own]
    assert not collectives(compiled)
    assert not re.search(r"= bf16\S* (copy|fusion|transpose)\(", compiled.as_text())


@pytest.mark.parametrize("kinds", ["AA", "EE"])
def test_few_key_heads_and_broadcast_operands_need_only_sums(kinds):
    mesh = support.make_mesh(kinds, devices(), data=2, model=4)
    specs = {"query": BOTH, "key": P("data"), "bias": P(None, "model"), "mask": P("data")}
    features = {"bias": ((1, 32, 512, 512), jnp.float32), "mask": ((4, 1, 1, 512), bool)}
    compiled = compile_both(jax_sdpa.attention, mesh, specs, shapes(4, 512, 2, **features))
    own = {"bf16[2,512,8,128]", "bf16[2,512,1,128]", "f32[1,8,512,512]", "pred[2,1,1,512]"}
    assert [own - set(operands) for operands in launches(compiled)] == [set(), set()]
    assert set(collectives(compiled)) == {"all-reduce"}


def test_residual_buffer_is_still_updated_in_place():
    mesh = support.make_mesh("AA", devices(), data=2, model=4)
    arrays = shapes(4, 512, 8, buffer=((4, 2048, 32), jnp.float32))
    sharding = jax.NamedSharding(mesh, BOTH)

    def attend(query, key, value, buffer):
        options = {"residual_out": buffer, "residual_start": (0, 512, 0), "implementation": "cuda"}
        return jax_sdpa.attention(query, key, value, return_residual=True, **options)

    inputs = (arrays[name] for name in ("query", "key", "value", "buffer"))
    compiled = jax.jit(attend, in_shardings=sharding, donate_argnums=3).lower(*inputs).compile()
    assert "f32[2,2048,8]" in launches(compiled)[0]
    assert not re.search(r"= f32\S* (copy|fusion)\(", compiled.as_text())


def context_parallel(strategy, order="zigzag", mesh=None, specs=BY_SEQUENCE):
    mesh = mesh or support.make_mesh("A", devices(), context=8)
    options = {"axis_name": "context", "strategy": strategy, "token_order": order}
    attention = functools.partial(jax_sdpa.context_parallel_attention, **options)
    return compile_both(attention, mesh, specs, shapes(1, 131072, 8))


def test_ring_hides_its_transfers_behind_kernels():
    compiled = context_parallel("ring")
    own = ("bf16[1,16384,32,128]", "bf16[1,16384,8,128]", "bf16[1,16384,8,128]")
    assert {tuple(operands[:3]) for operands in launches(compiled)} == {own}
    assert set(collectives(compiled)) == {"collective-permute"}

    # The compiled text is in the order of execution.
    text = compiled.as_text()
    events = re.findall(rf' collective-permute(|-start|-done)\(|"({ffi.TARGET_NAME})"', text)
    letters = {"-start": "(", "-done": ")", "": "!"}
    order = "".join("k" if kernel else letters[kind] for kind, kernel in events)
    # Only the way home of the keys' gradients has no kernel left to hide behind.
    assert order.replace("(k)", "").replace("k", "") in ("()", "!"), order

    one_query_shard = 16384 * 32 * 128 * 2
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * one_query_shard


def test_all_gather_gathers_in_the_inputs_dtype():
    compiled = context_parallel("all_gather")
    assert {x[0] for x in launches(compiled)} == {"bf16[1,8192,32,128]"}
    assert {x[1] for x in launches(compiled)} == {"bf16[1,131072,8,128]"}
    assert set(collectives(compiled)) == {"all-gather", "reduce-scatter"}
    assert not re.search(r"f32\[\S* all-gather(-done)?\(", compiled.as_text())


def test_all_to_all_trades_heads_for_sequence():
    compiled = context_parallel("all_to_all", "contiguous")
    own = ["bf16[1,131072,4,128]", "bf16[1,131072,1,128]", "bf16[1,131072,1,128]"]
    assert [operands[:3] for operands in launches(compiled)] == [own, own]
    assert set(collectives(compiled)) == {"all-to-all"}


@pytest.mark.parametrize(
    ("strategy", "query"),
    [
        ("ring", "bf16[1,32768,16,128]"),
        ("all_gather", "bf16[1,16384,16,128]"),
        ("all_to_all", "bf16[1,131072,4,128]"),
    ],
)
def test_context_parallelism_keeps_heads_split(strategy, query):
    mesh = support.make_mesh("EE", devices(), context=4, model=2)
    specs = dict.fromkeys(("query", "key"), P(None, "context", "model"))
    compiled = context_parallel(strategy, mesh=mesh, specs=specs)
    assert {operands[0] for operands in launches(compiled)} == {query}
    assert "all-reduce" not in collectives(compiled)


@pytest.mark.parametrize("kind", "AE")
def test_attention_trades_a_sharded_sequence_for_heads(kind):
    mesh = support.make_mesh(kind, devices(), context=8)
    compiled = compile_both(jax_sdpa.attention, mesh, BY_SEQUENCE, shapes(1, 131072, 8))
    own = ["bf16[1,131072,4,128]", "bf16[1,131072,1,128]", "bf16[1,131072,1,128]"]
    assert [operands[:3] for operands in launches(compiled)] == [own, own]
    assert set(collectives(compiled)) == {"all-to-all"}


def on_one_card(name, **options):
    """The compiled text of one of the programs that slice their arrays."""
    function, *shapes = placement.PROGRAMS[name]
    attention = functools.partial(jax_sdpa.attention, implementation="cuda", **options)
    card = jax.sharding.SingleDeviceSharding(devices()[0])
    traced = jax.jit(functools.partial(function, attention), in_shardings=card).trace(*shapes)
    return traced.lower(lowering_platforms=("cuda",)).compile().as_text()


def folded_into_launches(text):
    """The slices and update-slices that share a fusion with one of our calls."""
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", text, re.MULTILINE | re.DOTALL)
    ours = "".join(x for x in fusions if ffi.TARGET_NAME in x)
    return re.findall(r" ((?:dynamic-)?(?:update-)?slice)\(", ours)


@pytest.mark.parametrize("kernel", ["sm90", "sm80"])
@pytest.mark.parametrize("name", [x for x in placement.PROGRAMS if "over" in x])
def test_no_result_is_written_into_a_larger_array(name, kernel):
    text = on_one_card(name, config=jax_sdpa.Config(kernel=kernel))
    assert "dynamic-update-slice" not in folded_into_launches(text)


@pytest.mark.parametrize("name", ["cut-bias", "cut-query-and-cotangent"])
def test_only_keys_and_values_are_read_from_a_larger_array(name):
    assert not folded_into_launches(on_one_card(name))


def test_a_layer_of_a_stacked_cache_is_not_copied():
    text = on_one_card("stacked-cache")
    if jax.__version_info__ < (0, 11, 2):  # XLA folds no slices yet
        assert not folded_into_launches(text)
        return
    assert sorted(folded_into_launches(text)) == ["dynamic-slice"] * 2 + ["slice"] * 2
    assert not re.search(r"= bf16\[\S*4096\S* (copy|fusion)\(", text)


@test_promises.stored("partition-*-cuda")
def test_stored_call_on_auto_axes_compiles(path):
    name = test_promises.case_of(path)
    arrays, _, specs = test_promises.partition_arguments(name)
    mesh = support.make_mesh("AA", devices(), data=2, model=2)
    shardings = {x: jax.NamedSharding(mesh, specs[x]) for x in arrays}
    traced = jax.jit(test_promises.load(path).call, in_shardings=(shardings,)).trace(arrays)
    compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    queries = ["bf16[1,232,2,64]"] if name == "ragged" else ["bf16[1,80,2,64]"] * 2
    assert [operands[0] for operands in launches(compiled)] == queries
