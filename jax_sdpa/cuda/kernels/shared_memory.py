"""A kernel's shared memory, declared once. Plans take their sizes from it, and the C++ struct is
generated from it, with an assertion on the size of every type.

Barriers and other small records are the kernel's own, in C++. It gives their struct as the template
argument of `Config::SharedMemory`, and the declaration only leaves room for them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax_sdpa.cuda.kernels.tiling import round_up


class Type(NamedTuple):
    """A C++ type, and the header that declares it."""

    name: str
    size: int
    alignment: int
    header: str = "common/call.h"


class Array(NamedTuple):
    """With a count of 0 it takes no room: it is a null pointer, for code that is compiled out."""

    element: "Type | Struct"
    length: int


class Struct(NamedTuple):
    name: str
    members: Mapping[str, "Member"]


class Overlay(NamedTuple):
    """Members that take the same room, at different times."""

    members: Mapping[str, "Member"]


Member = Type | Array | Struct | Overlay

FLOAT, FLOAT4 = Type("float", 4, 4), Type("float4", 16, 16)


class SharedMemory:
    """`records` bytes for the kernel's records, and then the members in order."""

    def __init__(self, records: int, **members: Member) -> None:
        self._members = members
        whole = Struct("", {"records": Type("", records, 1), **members})
        self.size = size_of(whole)

    @property
    def source(self) -> str:
        """Follows the declaration of `Config`."""
        inner = list(_within(self._members))
        types = [x for x in inner if isinstance(x, Type)]
        lines = [f'#include "{x.header}"' for x in types]
        lines = [*dict.fromkeys(lines), "namespace sdpa {"]
        lines += dict.fromkeys(
            f"static_assert(sizeof({x.name}) == {x.size});"
            for x in _within(self._members, with_absent=False)
            if isinstance(x, Type)
        )
        lines += [f"struct {x.name} {_body(x.members)};" for x in inner if isinstance(x, Struct)]
        body = _body(self._members, f"static constexpr int kBytes = {self.size};")
        lines.append(f"template <class Records>\nstruct Config::SharedMemory : Records {body};")
        return "\n".join([*lines, "}", ""])


def size_of(member: Member) -> int:
    return _extent(member)[0]


def _extent(member: Member) -> tuple[int, int]:
    """Its size and alignment."""
    if isinstance(member, Type):
        return member.size, member.alignment
    if isinstance(member, Array):
        size, alignment = _extent(member.element)
        return size * member.length, alignment if member.length else 1
    extents = [_extent(x) for x in member.members.values()]
    end, widest = 0, max(alignment for _, alignment in extents)
    for size, alignment in extents:
        end = max(end, size) if isinstance(member, Overlay) else round_up(end, alignment) + size
    return round_up(end, widest), widest


def _within(members: Mapping[str, Member], with_absent: bool = True) -> Iterator[Member]:
    """All that the members are made of, each after its own parts."""
    for member in members.values():
        if isinstance(member, Array) and (member.length or with_absent):
            yield from _within({"": member.element}, with_absent)
        elif isinstance(member, Struct | Overlay):
            yield from _within(member.members, with_absent)
        yield member


def _body(members: Mapping[str, Member], *first_lines: str) -> str:
    def declaration(name: str, member: Member) -> str:
        if isinstance(member, Overlay):
            return f"union {_body(member.members)};"
        if not isinstance(member, Array):
            return f"{member.name} {name};"
        if member.length:
            return f"{member.element.name} {name}[{member.length:d}];"
        return f"static constexpr {member.element.name}* {name} = nullptr;"

    lines = (*first_lines, *(declaration(*x) for x in members.items()))
    return "{\n" + "".join(f"  {line}\n" for line in lines) + "}"
