"""A kernel's parameters, declared once, by name. Its C++ struct is generated from them.

So the two sides cannot disagree on an order or a type, and a name that is missing here does not
compile. The launcher lays out maps, then tensors, then scalars (runtime/program.py), and members
are sorted to match.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_sdpa.cuda.kernels.tiling import ceil_div, round_up
from jax_sdpa.cuda.runtime.program import TensorMap

_SCALAR_TYPES = {"int32": "int", "uint32": "u32", "int64": "i64", "float32": "float"}
_MAP, _TENSOR, _SCALAR = range(3)


class Tensor(NamedTuple):
    """The record of a buffer. With no buffer, it has no data."""

    buffer: str | None


class Map(NamedTuple):
    """A TMA descriptor, or a record of zeros."""

    described: TensorMap | None


class Struct(NamedTuple):
    name: str
    members: Mapping[str, "Value"]


# A tensor that only code behind a false constant names. All such of a struct share one record.
COMPILED_OUT = object()

# An int is an int32, and a float a float32.
Value = Tensor | Map | Struct | int | float | np.generic | object


def divisor(value: int) -> Struct:
    """Divides by multiplying (common/divisor.h)."""
    shift = (value - 1).bit_length()
    fields = {"value": value, "multiplier": ceil_div(1 << (31 + shift), value), "shift": shift}
    return Struct("Divisor", {name: np.uint32(x) for name, x in fields.items()})


def camel_case(name: str) -> str:
    return name.title().replace("_", "").replace("Kv", "KV")


@dataclasses.dataclass
class Layout:
    """A value as C++ declares it, and as the launcher fills it in."""

    type: str
    alignment: int
    maps: list[TensorMap | None] = dataclasses.field(default_factory=list)
    tensors: list[str | None] = dataclasses.field(default_factory=list)
    scalars: bytes = b""
    declarations: list[str] = dataclasses.field(default_factory=list)  # of the types that it needs

    @property
    def size(self) -> int:
        return 128 * len(self.maps) + 96 * len(self.tensors) + len(self.scalars)

    @property
    def kinds(self) -> list[int]:
        parts = {_MAP: self.maps, _TENSOR: self.tensors, _SCALAR: self.scalars}
        return [kind for kind, part in parts.items() if part]

    @property
    def source(self) -> str:
        declarations = "".join(dict.fromkeys(self.declarations))
        return f'#include "common/tensor.h"\nnamespace sdpa {{\n{declarations}}}\n'


def lay_out(value: Value) -> Layout:
    if isinstance(value, Struct):
        return _lay_out_struct(value)
    if isinstance(value, Map):
        return Layout("TensorMap", 64, maps=[value.described])
    if isinstance(value, Tensor):
        return Layout("Tensor", 8, tensors=[value.buffer])
    if isinstance(value, enum.IntEnum):
        name = type(value).__name__
        cases = ", ".join(f"k{camel_case(x.name)} = {x.value}" for x in type(value))
        declaration = f"enum class {name} : int {{ {cases} }};\n"
        return Layout(name, 4, scalars=np.int32(value).tobytes(), declarations=[declaration])
    number = np.asarray(value, {int: np.int32, float: np.float32}.get(type(value)))
    return Layout(_SCALAR_TYPES[number.dtype.name], number.itemsize, scalars=number.tobytes())


def _lay_out_struct(struct: Struct) -> Layout:
    members = {name: lay_out(x) for name, x in struct.members.items() if x is not COMPILED_OUT}
    lines = {name: f"{x.type} {name};" for name, x in members.items()}
    if unused := ", ".join(name for name in struct.members if name not in members):
        members[unused], lines[unused] = lay_out(Tensor(None)), f"union {{ Tensor {unused}; }};"
    names = sorted(members, key=lambda name: (members[name].kinds, -members[name].alignment))
    kinds = [kind for name in names for kind in members[name].kinds]
    if kinds != sorted(kinds):
        raise ValueError(f"only one member of {struct.name} may mix tensors and scalars")

    whole = Layout(struct.name, max(x.alignment for x in members.values()))
    for member in map(members.__getitem__, names):
        whole.scalars += bytes(-whole.size % member.alignment)
        whole.maps += member.maps
        whole.tensors += member.tensors
        whole.scalars += member.scalars
        whole.declarations += member.declarations
    whole.scalars += bytes(round_up(whole.size, whole.alignment) - whole.size)
    body = "".join(f"  {lines[name]}\n" for name in names)
    whole.declarations.append(
        f"struct {struct.name} {{\n{body}}};\n"
        f"static_assert(sizeof({struct.name}) == {whole.size});\n"
    )
    return whole
