"""What XLA is given for an NVIDIA GPU: one custom call a pass, and nothing around it."""

import dataclasses
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa.cuda.runtime import compiler, device, ffi
from tests.cuda.calls import Call, array, dense, ints, lower, paged, programs
from tests.sharding import support

# Operations that compute or move nothing.
FREE = {"stablehlo.reshape", "stablehlo.constant", "stablehlo.optimization_barrier"}


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    """The compile gate does that. Here a kernel's code is its prelude."""
    monkeypatch.setattr(device, "current_target", lambda: device.H100)
    monkeypatch.setattr(
        compiler,
        "compile_kernels",
        lambda kernels, _: {
            k: compiler.Compiled(compiler.prelude(k).encode(), "") for k in kernels
        },
    )


@dataclasses.dataclass
class Operation:
    name: str  # of the target, for a custom call
    operands: list  # shapes
    results: list
    attributes: dict  # as text


class Module:
    """A function's CUDA lowering, with calls to other functions inlined."""

    def __init__(self, function, *arguments):
        module = lower(function, *arguments).compiler_ir()
        functions = {x.attributes["sym_name"].value: x for x in module.body.operations}
        self.operations = list(walk(functions["main"], functions))
        self.launches = [x for x in self.operations if x.name == ffi.TARGET_NAME]

    def other_work(self, more_than=0):
        """The other operations that produce more than so many elements, with their shapes."""
        return [
            (x.name, shape)
            for x in self.operations
            if x.name not in (*FREE, ffi.TARGET_NAME)
            for shape in x.results
            if math.prod(shape) > more_than
        ]


def walk(parent, functions):
    for block in itertools.chain.from_iterable(parent.regions):
        for x in (view.operation for view in block.operations):
            if x.name == "func.call":
                yield from walk(functions[x.attributes["callee"].value], functions)
                continue
            is_custom = x.name == "stablehlo.custom_call"
            yield Operation(
                x.attributes["call_target_name"].value if is_custom else x.name,
                [tuple(value.type.shape) for value in x.operands],
                [tuple(value.type.shape) for value in x.results],
                {name: str(x.attributes[name]) for name in x.attributes},
            )
            yield from walk(x, functions)


def train(arguments):
    call = Call(arguments)
    return Module(call.train, call.arrays)


@pytest.mark.quick
@pytest.mark.parametrize("kernel", ["sm90", "sm80"])
@pytest.mark.parametrize("key_heads", [16, 2])
def test_each_pass_is_one_custom_call_and_nothing_else(kernel, key_heads):
    call = Call(dense(K=key_heads, is_causal=True, config=jax_sdpa.Config(kernel=kernel)))
    for function, passes in ((call.forward, 1), (call.train, 2)):
        module = Module(function, call.arrays)
        assert len(module.launches) == passes
        assert module.other_work() == []


@pytest.mark.parametrize("layout", ["".join(x) for x in itertools.permutations("BTN")])
def test_residual_is_written_and_read_in_its_layout(layout):
    module = train(dense(B=2, T=300, N=16, return_residual=True, residual_layout=layout))
    shape = tuple({"B": 2, "T": 300, "N": 16}[axis] for axis in layout)
    forward, backward = module.launches
    assert forward.results.count(shape) == 2  # it and its rounding error
    assert backward.operands.count(shape) == 3  # and its cotangent
    assert module.other_work() == []


def test_all_buffers_are_row_major():
    for launch in train(dense(return_residual=True, residual_layout="NBT")).launches:
        for name, values in (("operand", launch.operands), ("result", launch.results)):
            layouts = re.findall(r"dense<(.*?)>", launch.attributes[f"{name}_layouts"])
            minor_to_major = [list(map(int, re.findall(r"\d", layout))) for layout in layouts]
            assert minor_to_major == [list(range(len(shape)))[::-1] for shape in values]


def test_residual_out_is_updated_in_place():
    buffer = array(3, 20, 5000, dtype=jnp.float32)
    options = {"residual_layout": "BNT", "residual_out": buffer, "residual_start": (1, 2, 3)}
    call = Call(dense(return_residual=True, **options))
    module = Module(call.forward, call.arrays)
    (launch,) = module.launches
    operand, result = launch.operands.index(buffer.shape), launch.results.index(buffer.shape)
    aliases = re.findall(r"\d+", launch.attributes["output_operand_aliases"])
    assert aliases == [str(result), str(operand)]
    assert module.other_work() == []


@pytest.mark.parametrize(
    "options",
    [
        {"bias": array(1, 16, 1, 4096)},
        {"bias": array(1, 1, 4096, 4096, dtype=jnp.float32)},
        {"mask": array(2, 1, 1, 4096, dtype=bool)},
        {"mask": array(4096, 4096, dtype=bool)},
        {"segment_ids": ints(2, 4096), "query_offset": ints(), "query_seq_lengths": ints(2)},
    ],
    ids=["key-bias", "shared-bias", "key-mask", "shared-mask", "ids"],
)
def test_features_are_not_expanded(options):
    call = Call(dense(K=4, **options))
    module = Module(call.forward, call.arrays)
    assert len(module.launches) == 1
    assert module.other_work(more_than=2) == []


def test_a_traced_window_needs_no_mask():
    call = Call(dense(T=65536, left=ints()))

    def attend(arrays):
        *vectors, left = (arrays[name] for name in ("query", "key", "value", "left"))
        return jax_sdpa.attention(*vectors, local_window_size=(left, 0), implementation="cuda")

    assert Module(attend, call.arrays).other_work(more_than=2) == []


def test_the_ring_leaves_multiprocessors_for_its_transfers():
    call = Call(dense(128, T=32768, is_causal=True))
    ring = support.on_one_device(2, strategy="ring", implementation="cuda")

    def gradient(arrays):
        return jax.grad(lambda x: ring(**x, return_residual=True)[0].sum())(arrays)

    launches = [x for each in programs(gradient, call.arrays, device.H100) for x in each.launches]
    assert {x.max_ctas for x in launches if "sm90" in x.kernel.name} == {128}


def test_paged_cache_is_not_gathered():
    call = Call(paged())
    module = Module(call.forward, call.arrays)
    assert len(module.launches) == 1
    assert module.other_work(more_than=4) == []


def test_vmap_is_one_call_that_does_not_repeat_shared_keys():
    call = Call(dense())
    mapped = jax.vmap(call.forward, ({"query": 0, "key": None, "value": None},))
    module = Module(mapped, call.arrays | {"query": array(3, 2, 4096, 16, 64)})
    (launch,) = module.launches
    assert [shape[0] for shape in launch.operands] == [3, 1, 1]
    assert all(shape[0] == 1 for _, shape in module.other_work())


@pytest.mark.quick
@pytest.mark.parametrize(("saved", "launches"), [(jax_sdpa.CHECKPOINT_NAMES, 2), ((), 3)])
def test_checkpoint_names_keep_remat_to_one_forward(saved, launches):
    call = Call(dense())
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    loss = jax.checkpoint(lambda arrays: jnp.sin(call.forward(arrays)).sum(), policy=policy)
    assert len(Module(jax.value_and_grad(loss), call.arrays).launches) == launches


@pytest.mark.parametrize("key_heads", [16, 2])
def test_new_lengths_and_batch_sizes_reuse_the_kernels(key_heads):
    def kernels(**sizes):
        call = Call(dense(128, K=key_heads, is_causal=True, **sizes))
        passes = programs(call.train, call.arrays, device.H100)
        return {launch.kernel for program in passes for launch in program.launches}

    first = kernels(B=8, T=4096)
    for sizes in ({"B": 9, "T": 4096}, {"B": 8, "T": 4001}, {"B": 16, "T": 9000, "S": 12345}):
        assert kernels(**sizes) <= first


@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_is_float32_gradients_and_a_few_numbers_a_row(deterministic):
    call = Call(dense(128, T=32768, K=2, config=jax_sdpa.Config(deterministic=deterministic)))
    gradients = 4 * sum(x.size for x in call.arrays.values())
    rows = 4 * math.prod(call.arrays["query"].shape[:-1])
    forward, backward = (
        sum(
            math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize
            for name, buffer in program.buffers.items()
            if buffer.is_output and name not in ("out", "d_query", "d_key", "d_value")
        )
        for program in programs(call.train, call.arrays, device.H100)
    )
    # What rounding took from the output, and then the residual, its error and the tile queue.
    assert forward <= call.arrays["query"].size * 2 + 2 * rows + 16
    assert backward <= gradients + 8 * rows
