"""Runs the C++ of several traced functions in one kernel, on the emulator or on a GPU."""

import dataclasses
import hashlib
import math
import os
from pathlib import Path

import jax
import numpy as np

from jax_sdpa import trace
from jax_sdpa.cuda.runtime import device, ffi
from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program
from jax_sdpa.trace import loops, tangents
from jax_sdpa.trace.derivatives import differentiate
from tests import emulator
from tests.emulator import build

HARNESS = (Path(__file__).parent / "harness.h").read_text().replace("#pragma once", "")
COTANGENT = 0.5

SCORE = f"""
  float slope;
  p.give(score_logit(captures, mods::Product{{-p.score, -1}}, p.b, p.h, p.q, p.kv, slope));
  p.give(score_logit(captures, p.score, p.b, p.h, p.q, p.kv, slope));
  p.give(slope);
  score_mod_capture_gradients(captures, p.score, p.b, p.h, p.q, p.kv, {COTANGENT}f,
      [&](int site, int capture, int index, float value) {{
        p.give(site), p.give(capture), p.give(index), p.give(value);
      }});
"""
# The functions of second derivatives, whose arguments these are.
SCORE_TANGENT, GRADIENT, GRADIENT_TANGENT = 0.75, -1.5, 0.25
_AT = f"captures, p.score, p.b, p.h, p.q, p.kv, {SCORE_TANGENT}f"
TANGENTS = f"""
  p.give(score_mod(captures, p.score, p.b, p.h, p.q, p.kv));
  p.give(score_mod_tangent({_AT}));
  p.give(score_mod_gradient_tangent({_AT}, {GRADIENT}f, {GRADIENT_TANGENT}f));
  score_mod_capture_tangents({_AT}, {GRADIENT}f, {GRADIENT_TANGENT}f,
      [&](int site, int capture, int index, float value) {{
        p.give(site), p.give(capture), p.give(index), p.give(value);
      }});
"""
MASK = """
  p.give(int(mask_mod(captures, p.b, p.h, p.q, p.kv)));
  Interval<bool> bounds = mask_mod_bounds(captures, p.b, p.h, {p.q, p.last_q}, {p.kv, p.last_kv});
  p.give(int(bounds.low)), p.give(int(bounds.high));
"""


@dataclasses.dataclass
class ScoreResults:
    value: np.ndarray
    value_after_bias: np.ndarray  # where the score is no product
    slope: np.ndarray
    gradients: list[np.ndarray]  # [point, element] for each capture


@dataclasses.dataclass
class TangentResults:
    value: np.ndarray
    tangent: np.ndarray
    of_score_gradient: np.ndarray
    of_gradients: list[np.ndarray]


@dataclasses.dataclass
class MaskResults:
    value: np.ndarray  # at the first corner
    surely_all: np.ndarray
    maybe_some: np.ndarray


def is_mask(mod):
    return mod.nodes[-1].type == "bool"


def kernel_of(mods, starts, moving=False):
    headers, cases = {}, []
    for n, (mod, own) in enumerate(zip(mods, starts, strict=True)):
        source = trace.cuda_source(*((None, mod) if is_mask(mod) else (mod, None)))
        includes, _, functions = source.partition("namespace sdpa {")
        if not is_mask(mod):
            more = trace.cuda_tangents(mod, True) if moving else trace.cuda_score_logit(mod)
            functions += more.replace("sdpa {", f"sdpa::case{n} {{", 1)
        calls = MASK if is_mask(mod) else TANGENTS if moving else SCORE
        headers[includes] = None
        cases.append(
            f"namespace sdpa::case{n} {{{functions}"
            f"namespace sdpa::case{n} {{\n__device__ void run(const int* words, Point& p) {{\n"
            f"  const int starts[] = {{{', '.join(map(str, [*own, 0]))}}};\n"
            f"  TestCaptures captures = {{words, starts}};{calls}}}\n}}\n"
        )
    calls = "".join(f"    sdpa::case{n}::run(words, p);\n" for n in range(len(mods)))
    text = (
        "".join([*headers, HARNESS, *cases])
        + 'extern "C" __global__ void KERNEL_NAME(const __grid_constant__ sdpa::Params params) {\n'
        "  const int* words = static_cast<const int*>(params.data.data);\n"
        "  for (int n = threadIdx.x; n < params.points.columns; n += 32) {\n"
        f"    sdpa::Point p = sdpa::Point::of(params, n);\n{calls}  }}\n}}\n"
    )
    # The path is a part of the compilers' cache keys, so it follows from the text.
    path = build.cache_directory() / f"mods-{hashlib.sha256(text.encode()).hexdigest()[:24]}.cu"
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)
    return Kernel("mods", str(path), ())


def on_gpu(program, inputs):
    target = device.current_target()
    return jax.device_get(jax.jit(lambda arrays: ffi.run(program, arrays, target))(inputs))


def run(traced, score, b, h, q, kv, last_q=None, last_kv=None, machine=emulator.run, moving=False):
    """The results of each (mod, captures) at each point. Bounds run from q and kv to the lasts.

    With `moving` they are TangentResults, and the captures' tangents follow the captures.
    """
    indices = (b, h, q, kv, q if last_q is None else last_q, kv if last_kv is None else last_kv)
    columns = np.broadcast_arrays(np.asarray(score, np.float32).view(np.int32), *indices)
    points = np.stack(columns).reshape(7, -1).astype(np.int32)
    data, starts = bytes(4), []
    for _, captures in traced:
        starts.append([])
        for capture in captures:
            starts[-1].append(len(data) // 4)
            data += np.asarray(capture).tobytes()
            data += bytes(-len(data) % 4)
    mods = [mod for mod, _ in traced]
    heights = [3 + 4 * sum(_steps_of_sites(mod, moving)) for mod in mods]
    inputs = {"points": points, "data": np.frombuffer(data, np.int32)}
    buffers = {
        "points": Buffer(points.shape, points.dtype, "rc", is_input=True),
        "data": Buffer(inputs["data"].shape, points.dtype, "c", is_input=True),
        "out": Buffer((sum(heights), points.shape[1]), points.dtype, "rc", is_output=True),
    }
    launch = Launch(kernel_of(mods, starts, moving), 32, 0, 1, (), tuple(buffers), b"", 1)
    out = machine(Program(buffers, (launch,)), inputs)["out"]
    parts = np.split(out, np.cumsum(heights)[:-1])
    return [_results(mod, rows, moving) for mod, rows in zip(mods, parts, strict=True)]


def _steps_of_sites(mod, moving):
    """How many times each load gives a gradient."""
    if is_mask(mod):
        return []
    found = tangents.gradient_tangents(mod, True) if moving else differentiate(mod)
    nodes, counters = found.build.nodes, found.build.counters
    return [math.prod(loops.length(nodes, c) for c in counters[x]) for x in found.loads]


def _results(mod, rows, moving):
    if is_mask(mod):
        return MaskResults(*rows.astype(bool))
    count = rows.shape[1]
    gradients = [np.zeros((count, capture.size)) for capture in mod.captures]
    sites = trace.tangent_sites(mod, True) if moving else trace.cost(mod).sites
    given = rows[3:].reshape(-1, 4, count)
    assert np.bincount(given[:, 0, 0]).tolist() == _steps_of_sites(mod, moving)
    for numbers, captures, index, value in given:
        site = sites[numbers[0]]
        assert (numbers == numbers[0]).all() and (captures == site.capture).all()
        assert index.min() >= 0
        with np.errstate(invalid="ignore"):
            gradients[site.capture][np.arange(count), index] += value.view(np.float32)
    if moving:
        return TangentResults(*rows[:3].view(np.float32), gradients)
    return ScoreResults(*rows[:3].view(np.float32), [x / COTANGENT for x in gradients])


def evaluated(traced, score, b, h, q, kv):
    """`trace.evaluate` at each point."""
    mod, captures = traced
    indices = [np.asarray(x, np.int32).reshape(1, 1, -1) for x in np.broadcast_arrays(b, h, q, kv)]
    score = None if score is None else np.asarray(score, np.float32).reshape(1, 1, -1)
    result = jax.jit(trace.evaluate, static_argnums=0)(mod, captures, score, *indices)
    return np.broadcast_to(result, indices[0].shape).ravel()
