"""The emulator's instructions against NumPy. The same tests on a GPU tie them to the hardware."""

import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sdpa.cuda.runtime import device, ffi
from jax_sdpa.cuda.runtime.program import TensorMap
from tests import emulator
from tests.emulator import programs

DTYPES = {"bf16": jnp.bfloat16, "f16": np.float16, "float": np.float32}


def run_on_gpu(program, inputs):
    target = device.current_target()
    if target.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return jax.device_get(jax.jit(lambda arrays: ffi.run(program, arrays, target))(inputs))


@pytest.fixture(
    params=[
        pytest.param(emulator.run, id="emulated", marks=pytest.mark.emulator),
        pytest.param(run_on_gpu, id="hardware", marks=pytest.mark.gpu),
    ]
)
def run(request):
    def run(name, inputs, outputs, **launch):
        return request.param(programs.program(name, inputs, outputs, **launch), inputs)

    return run


def small_integers(seed, *shape):
    """Their products add up exactly, in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


@pytest.mark.parametrize("register_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize(("element", "columns"), [("bf16", 176), ("f16", 8)])
def test_wgmma(run, element, columns, transpose_a, transpose_b, register_a):
    a, b = small_integers(0, 64, 128), small_integers(1, 128, columns)
    stored = {"a": a.T if transpose_a else a, "b": b if transpose_b else b.T}
    outputs = run(
        "products",
        {name: x.astype(DTYPES[element], order="C") for name, x in stored.items()},
        {"d": ((64, columns), np.float32)},
        threads=128,
        maps=tuple(TensorMap(name, len(x)) for name, x in stored.items()),
        constants={
            "T": element,
            "kColumns": columns,
            "kTransposeA": transpose_a,
            "kTransposeB": transpose_b,
            "kRegisterA": register_a,
        },
    )
    np.testing.assert_array_equal(outputs["d"], a @ b)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [16, 32, 64, 128])
def test_wgmma_descriptors_of_every_swizzle(run, width, transposed):
    matrix, span = small_integers(0, 128, 16), width // 2
    # Blocks of 8 lines of `width` bytes, by their place along the 128 and then along k.
    if transposed:
        blocks = matrix.reshape(-1, span, 2, 8).transpose(0, 2, 3, 1)
        along_index, along_k = 16 * width, 8 * width
    else:
        padded = np.pad(matrix, [(0, 0), (0, max(span - 16, 0))])
        blocks = padded.reshape(16, 8, -1, span).transpose(0, 2, 1, 3)
        along_index, along_k = blocks[0].size * 2, 8 * width
    swapped = transposed and width > 16
    leading, stride = (along_index, along_k) if swapped else (along_k, along_index)
    chunks = blocks.reshape(-1, 8)
    number = np.arange(len(chunks))
    image = chunks[number ^ number // 8 % (width // 16)].astype(jnp.bfloat16)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[width]
    outputs = run(
        "descriptors",
        {"image": image},
        {"d": ((128, 64), np.float32)},
        threads=128,
        constants={"kTransposed": transposed},
        scalars=struct.pack("<Q", mode << 62 | stride // 16 << 32 | leading // 16 << 16),
    )
    by_row = outputs["d"].reshape(4, 8, 4, 16, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(64, 128)
    np.testing.assert_array_equal(by_row, matrix[:64] @ matrix.T)


def fp8_sums(a, b):
    """Each 32 products and the sum so far are cut to 13 bits below their largest exponent."""

    def exponent(x, least=-200):
        return np.where(x == 0, -200, np.maximum(np.frexp(x)[1] - 1, least))

    def cut(x, top):
        return np.ldexp(np.trunc(np.ldexp(x, 13 - top)), top - 13)

    sums = np.zeros((len(a), len(b)))
    for k in range(0, a.shape[1], 32):
        left, right = a[:, None, k : k + 32], b[None, :, k : k + 32]
        top = np.maximum((exponent(left, -6) + exponent(right, -6)).max(-1), exponent(sums))
        sums = cut(sums, top) + cut(left * right, top[..., None]).sum(-1)
        sums = cut(sums, exponent(sums))
    return sums


@pytest.mark.parametrize("register_a", [False, True])
def test_fp8_wgmma_and_conversions(run, register_a):
    rng, e4m3 = np.random.default_rng(0), jnp.float8_e4m3fn
    a, b = (rng.normal(size=(2, 64, 128)) * 2 ** rng.uniform(-6, 6, (2, 64, 128))).astype(e4m3)
    floats = np.float32(rng.normal(size=512) * 2 ** rng.uniform(-11, 10, 512))
    floats[:4] = [np.nan, -np.inf, 17, 2**-10]
    outputs = run(
        "fp8_products",
        {"a": a, "b": b, "floats": floats},
        {"d": ((64, 64), np.float32), "converted": ((512,), np.float16)},
        threads=128,
        maps=(TensorMap("a", 64), TensorMap("b", 64)),
        constants={"kRegisterA": register_a},
    )
    np.testing.assert_array_equal(
        outputs["converted"], np.float16(floats.clip(-448, 448).astype(e4m3))
    )
    np.testing.assert_array_equal(outputs["d"], fp8_sums(np.float64(a), np.float64(b)))


@pytest.mark.parametrize("element", DTYPES)
def test_mma(run, element):
    depth = 8 if element == "float" else 16
    a, b, c = small_integers(0, 16, depth), small_integers(1, 8, depth), small_integers(2, 16, 8)
    # TF32 drops low bits, even those that would round up.
    given_a = a * np.float32(1 + 2**-11) if element == "float" else a.astype(DTYPES[element])
    inputs = {"a": given_a, "b": b.astype(DTYPES[element]), "c": c}
    outputs = run(
        "warp_product", inputs, {"d": (c.shape, np.float32)}, threads=32, constants={"T": element}
    )
    a[-1] = 0
    np.testing.assert_array_equal(outputs["d"], c + a @ b.T)


@pytest.mark.parametrize(
    "corner",
    [(0, 0, 0, 0), (64, 1, 9, 1), (8, -1, -5, 1), (-16, 2, 0, 0), (0, 0, 0, 2), (0, 0, -99, 0)],
    ids=str,
)
def test_boxes_and_bulk_copies(run, corner):
    rows, heads = 8, 2
    array = np.arange(1, 1 + 2 * 13 * 3 * 72, dtype=np.uint16).reshape(2, 13, 3, 72)
    terms, copy = np.array([1, -2, 0.5, 7], np.float32), np.full_like(array, 60000)
    outputs = run(
        "boxes",
        {"array": array, "terms": terms, "sums": np.ones(12, np.float32), "copy": copy},
        {
            "image": ((rows * heads, 64), np.uint16),
            "sums": ((12,), np.float32),
            "copy": (copy.shape, np.uint16),
        },
        threads=32,
        maps=(TensorMap("array", rows, heads), TensorMap("copy", rows, heads)),
        constants={"kBoxBytes": rows * heads * 128},
        scalars=struct.pack("<4i", *corner),
    )

    box, stored = np.zeros((rows, heads, 64), np.uint16), copy.copy()
    for place in np.ndindex(box.shape):
        index = corner[3], *np.add(place, corner[2::-1])
        if all(0 <= i < size for i, size in zip(index, array.shape, strict=True)):
            box[place] = array[index]
            stored[index] = array[index] if min(corner) >= 0 else copy[index]
    chunks = box.reshape(-1, 8, 8)
    swizzled = [line[np.arange(8) ^ number % 8] for number, line in enumerate(chunks)]
    np.testing.assert_array_equal(outputs["image"], np.reshape(swizzled, (-1, 64)))
    np.testing.assert_array_equal(outputs["sums"], np.tile(terms, 3) + np.r_[5, np.ones(7), terms])
    np.testing.assert_array_equal(outputs["copy"], stored)


def test_warp_and_scalar_instructions(run):
    lane = np.arange(32)
    n = np.random.default_rng(0).integers(-99, 99, 32).astype(np.int32)
    x = np.random.default_rng(1).normal(size=32).astype(np.float32)
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1 - 3 * 2**-11]
    x[:9] = [*ties, 65520, 3e-8, 1e-6, -np.inf, -0.0]

    with np.errstate(over="ignore"):
        half = x.astype(np.float16)
    transposed = 64 * (lane // 8) + lane % 8 + 8 * 2
    expected = [
        n[3 * lane % 32],
        n[lane // 8 * 8 + 1],
        n[np.where(lane >= 3, lane - 3, lane)],
        n[np.where(lane % 16 < 13, lane + 3, lane)],
        n[lane ^ 5],
        np.sum((n > 0) << lane),
        0,
        n.min(),
        n.view(np.uint32).max(),
        n.reshape(2, 16).sum(1).repeat(16),
        x.astype(jnp.bfloat16).view(np.uint16) | np.int64(0x3F80 << 16),
        half.view(np.uint16) | np.int64(0x3C00 << 16),
        half.astype(np.float32).view(np.uint32),
        (x.view(np.uint32) + 0x1000) & 0xFFFFE000,
        transposed | (transposed + 8) << 16,
    ]
    shape = (len(expected), 32)
    outputs = run("lanes", {"ints": n, "floats": x}, {"out": (shape, np.uint32)}, threads=32)
    rows = [np.broadcast_to(row, 32).astype(np.uint32) for row in expected]
    np.testing.assert_array_equal(outputs["out"], rows)
