"""Reads PTX, to check NVRTC's optimiser with no card."""

import collections
import operator
import re

_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}


def _truncating_divide(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


_ARITHMETIC = {
    **{"mov": lambda x: x, "cvta": lambda x: x, "neg": operator.neg, "abs": abs},
    **{"add": operator.add, "sub": operator.sub, "min": min, "max": max},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    "div": _truncating_divide,
    "rem": lambda x, y: x - _truncating_divide(x, y) * y,
    "selp": lambda x, y, chosen: x if chosen else y,
}


def _width(kind):
    return 1 if kind == "pred" else int(kind[1:])


def _as(kind, x):
    """The low bits of `x`, as a number of a PTX type."""
    width = _width(kind)
    x &= (1 << width) - 1
    return x - (1 << width) if kind[0] == "s" and x >> width - 1 else x


def _compute(name, modifiers, values):
    kind = modifiers[-1]
    width, typed = _width(kind), [_as(kind, x) for x in values]
    if name in _ARITHMETIC:
        return _as(kind, _ARITHMETIC[name](*typed))
    if name == "setp":
        return int(_COMPARISONS[modifiers[0]](*typed))
    if name == "cvt":
        return _as(modifiers[-2], typed[0])
    if name in ("mul", "mad"):
        product = typed[0] * typed[1] >> width * (modifiers[0] == "hi")
        return product + sum(values[2:])
    if name in ("shl", "shr"):
        count = min(_as("u32", values[1]), width)
        return typed[0] << count if name == "shl" else typed[0] >> count
    if name == "shf" and modifiers[1] == "wrap":
        both, count = typed[1] << 32 | typed[0], typed[2] & 31
        return both << count >> 32 if modifiers[0] == "l" else both >> count
    if name == "bfe":
        return _as(f"{kind[0]}{values[2]}", typed[0] >> values[1])
    if name == "bfi":
        field = (1 << values[3]) - 1 << values[2]
        return typed[1] & ~field | typed[0] << values[2] & field
    raise NotImplementedError(f"{name}.{'.'.join(modifiers)}")


class Kernel:
    """A small integer kernel, to run on the CPU.

    Only the instructions that such kernels compile to are known. Any other is an error, so that
    nothing passes unread.
    """

    def __init__(self, ptx, name):
        found = re.search(rf"\.entry {name}\((.*?)\).*?^{{(.*?)^}}", ptx, re.DOTALL | re.MULTILINE)
        self._parameters = re.findall(rf"{name}_param_\d+", found[1])
        self._labels, self._code = {}, []
        for line in re.sub(r"//.*", "", found[2]).splitlines():
            line = line.strip("{} \t;")
            if line.endswith(":"):
                self._labels[line[:-1]] = len(self._code)
            elif line and not line.startswith("."):
                guard, instruction, operands = re.match(r"(@\S+)?\s*(\S+)\s*(.*)", line).groups()
                operands = [x.strip() for x in operands.split(",")]
                self._code.append((guard, *instruction.split(".", 1), operands))

    def run(self, arguments, memory, thread=0):
        """Runs one thread on `memory`, a bytearray. A pointer is an offset into it."""
        registers = {"%tid.x": thread, **dict(zip(self._parameters, arguments, strict=True))}

        def read(operand):
            return registers[operand] if operand[0] not in "-0123456789" else int(operand, 0)

        def bytes_at(address, kind):
            start = _as("u64", sum(map(read, address.strip("[]").split("+"))))
            assert start + _width(kind) // 8 <= len(memory), f"{address} is out of bounds"
            return slice(start, start + _width(kind) // 8)

        line = 0
        while True:
            guard, name, *suffix, operands = self._code[line]
            modifiers = suffix[0].split(".") if suffix else []
            line += 1
            if guard and (read(guard.lstrip("@!")) & 1) == guard.startswith("@!"):
                continue
            if name == "ret":
                return
            if name == "bra":
                line = self._labels[operands[0]]
            elif name == "st":
                size, value = _width(modifiers[-1]) // 8, read(operands[1])
                stored = _as(f"u{8 * size}", value).to_bytes(size, "little")
                memory[bytes_at(operands[0], modifiers[-1])] = stored
            elif name == "ld" and "param" in modifiers:
                registers[operands[0]] = read(operands[1].strip("[]"))
            elif name == "ld":
                loaded = int.from_bytes(memory[bytes_at(operands[1], modifiers[-1])], "little")
                registers[operands[0]] = _as(modifiers[-1], loaded)
            else:
                registers[operands[0]] = _compute(name, modifiers, list(map(read, operands[1:])))


def counted_loops(ptx):
    """The labels of the loops whose counter the optimiser knew: its start, step and end."""
    code = re.sub(r"(// begin inline asm\s+)mov", r"\1opaque", ptx)
    definitions = collections.defaultdict(list)
    for name, result, operands in re.findall(r"^\t(\w+)\S*\s+(%\w+), (.*);", code, re.MULTILINE):
        definitions[result].append((name, re.findall(r"%[\w.]+", operands)))

    def is_counted(predicate):
        """Whether it follows from constants alone, by additions among other steps."""
        steps, seen, pending = set(), set(), [predicate]
        while pending:
            seen.add(register := pending.pop())
            for name, sources in definitions[register] or [("unknown", [])]:
                steps.add(name)
                pending += set(sources) - seen
        return "add" in steps and steps <= {"mov", "add", "setp", "not", "cvt"}

    # A loop ends by a branch back, or by one that jumps over that. One to the exit is none.
    ends = re.finditer(r"@!?(%p\d+) bra \s*(\S+);(?:\s*bra.uni\s+(\S+);)?", code)
    return [
        label
        for end in ends
        for label in end.groups()[1:]
        if label and code.index(f"\n{label}:") < end.start() and is_counted(end[1])
        if f"\n{label}:\n\tret;" not in code
    ]
