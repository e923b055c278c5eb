"""What a kernel is compiled for, beyond its call: a typed configuration, and its C++ twin."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from jax_sdpa.cuda.kernels.job import Job
from jax_sdpa.cuda.kernels.params import camel_case
from jax_sdpa.cuda.kernels.shared_memory import SharedMemory


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """Each kernel derives its own. The fields become the members of the C++ struct `Config`.

    A bool or an int is a constant, so `block_q` is `Config::kBlockQ`, and a str names a type. The
    fields of a dataclass among them count as the kernel's own, so that kernels can share some.

    Attributes:
      source: The kernel's file, without ".cu", in csrc/kernels.
      features: The only ones of `call.constants` that it heeds, so that one variant serves many
        calls. None is all of them.
      reads_vectors: Whether it depends on the element types and the head dims.
    """

    source: ClassVar[str]
    features: ClassVar[tuple[str, ...] | None] = None
    reads_vectors: ClassVar[bool] = True
    threads: int

    @property
    def name(self) -> str:
        """What profiles call it."""
        return self.source.removeprefix("common/").replace("/", "_")

    @property
    def launched_threads(self) -> int:
        return self.threads

    def shared_memory(self, job: Job) -> SharedMemory | None:
        return None

    def shared_bytes(self, job: Job) -> int:
        shared = self.shared_memory(job)
        return shared.size if shared else 0

    def fits(self, job: Job) -> bool:
        return self.shared_bytes(job) <= job.target.shared_bytes

    def declaration(self, job: Job) -> str:
        """Follows that of the kernel's Params."""
        lines = ["using Params = sdpa::Params;", "template <class Records> struct SharedMemory;"]
        for field, value in flat_fields(self):
            name = camel_case(field)
            if isinstance(value, str):
                lines.append(f"using {name} = {value};")
            elif isinstance(value, bool):
                lines.append(f"static constexpr bool k{name} = {str(value).lower()};")
            else:
                lines.append(f"static constexpr int k{name}{{{value:d}}};")
        body = "".join(f"  {line}\n" for line in lines)
        shared = self.shared_memory(job)
        return (
            f"namespace sdpa {{\nstruct Config {{\n{body}}};\n}}\n{shared.source if shared else ''}"
        )


def flat_fields(config: Any) -> Iterator[tuple[str, Any]]:
    """The names and values of a configuration's fields, and of those of its parts."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from flat_fields(value)
        else:
            yield field.name, value
