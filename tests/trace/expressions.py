"""Random functions, each with a meaning in jax.numpy and one written out in NumPy."""

import operator

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

_random = np.random.default_rng(0)
TABLES = {
    "ids": np.repeat(_random.integers(-2, 4, 24), 3).astype(np.int32),
    "grid": _random.integers(-50, 50, (5, 7)).astype(np.int32),
    "flags": np.repeat(_random.random(20) < 0.5, 4),
    "reals": np.array([*_random.integers(-40, 40, 30) / 4, np.nan, np.inf, -np.inf], np.float32),
}


def _exact(function):
    """In 64 bits, then wrapped."""
    return lambda *xs: function(*(np.asarray(x, np.int64) for x in xs)).astype(np.int32)


def _truncated(x, y):
    return np.where(y == 0, -1, np.sign(x) * np.sign(y) * (abs(x) // abs(y)))


def _amount(y):
    return np.where((y < 0) | (y > 32), 32, y)


def _to_int(x):
    return np.clip(np.nan_to_num(np.asarray(x, np.float64)), INT_MIN, INT_MAX).astype(np.int32)


def _lookup(name):
    table = TABLES[name]

    def in_numpy(*index):
        pairs = zip(index, table.shape, strict=True)
        return table[tuple(np.clip(np.where(x < 0, x + n, x), 0, n - 1) for x, n in pairs)]

    return lambda *index: jnp.asarray(table)[index], in_numpy


def _filled(x):
    size = len(TABLES["ids"])
    return np.where((x >= -size) & (x < size), _lookup("ids")[1](x), np.int32(7))


def _both(name):
    return getattr(jnp, name), getattr(np, name)


def _unsigned(function):
    return (lambda *xs: function(*(x.astype("uint32") for x in xs)).astype("int32"),) * 2


_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor")

# By result and operand types (int, float, bool): each name's meanings in JAX and in NumPy. Only
# float operations that round exactly are here, so results must agree to the bit.
OPERATIONS = {
    "i:ii": {
        **{name: _both(name) for name in ("add", "subtract", "multiply", "minimum", "maximum")},
        **{name: _both(name) for name in _BITS},
        "//": (operator.floordiv, _exact(lambda x, y: np.where(y == 0, -1 - (x != 0), x // y))),
        "%": (operator.mod, _exact(np.mod)),
        "div": (lax.div, _exact(_truncated)),
        "rem": (lax.rem, _exact(lambda x, y: x - _truncated(x, y) * y)),
        "<<": (operator.lshift, _exact(lambda x, y: x << _amount(y))),
        ">>": (operator.rshift, _exact(lambda x, y: x >> _amount(y))),
        ">>>": (lax.shift_right_logical, _exact(lambda x, y: (x % 2**32) >> _amount(y))),
        "unsigned %": _unsigned(lambda x, y: x % (y | 1)),
        "unsigned //": _unsigned(lambda x, y: x // (y | 1)),
        "int8 *": (lambda x, y: (x.astype("int8") * y.astype("int8")).astype("int32"),) * 2,
        "grid": _lookup("grid"),
    },
    "i:i": {
        **{name: _both(name) for name in ("negative", "abs", "sign", "invert", "square")},
        "// 8": (lambda x: x // 8,) * 2,
        "// 5": (lambda x: x // 5,) * 2,
        "% 16": (lambda x: x % 16,) * 2,
        "% 11": (lambda x: x % 11,) * 2,
        "ids": _lookup("ids"),
        "filled": (lambda x: jnp.take(TABLES["ids"], x, fill_value=7), _filled),
    },
    "i:bii": {"where": _both("where")},
    "i:f": {"to int": (lambda x: x.astype(jnp.int32), _to_int)},
    "b:ii": {name: _both(name) for name in _COMPARISONS},
    "b:ff": {name: _both(name) for name in _COMPARISONS},
    "b:bb": {name: _both(name) for name in _BITS},
    "b:b": {"not": _both("logical_not")},
    "b:i": {"flags": _lookup("flags"), "near": (lambda x: abs(x) < 9,) * 2},
    "f:ff": {name: _both(name) for name in ("add", "subtract", "minimum", "maximum")},
    "f:f": {
        **{name: _both(name) for name in ("negative", "abs", "floor", "ceil", "round")},
        "* 4": (lambda x: x * 4,) * 2,
        "/ -2": (lambda x: x / -2,) * 2,
    },
    "f:i": {"to float": (lambda x: x.astype("float32"),) * 2, "reals": _lookup("reals")},
    "f:bff": {"where": _both("where")},
}
_MEANINGS = {(key, name): x for key, group in OPERATIONS.items() for name, x in group.items()}
_INTEGERS = (0, 1, -1, 2, 3, -7, 31, 32, 64, 100, 2**20 + 1, INT_MAX, INT_MIN)


@st.composite
def expressions(draw, kind, depth, has_score=False):
    """A tree of (key, name, *operands), whose leaves are the names of arguments and numbers."""
    if kind != "b" and (depth <= 0 or draw(st.integers(0, 5)) == 5):
        if kind == "i":
            names = st.sampled_from(("q", "kv", "kv", "q", "h", "b"))
            return draw(st.one_of(names, names, st.sampled_from(_INTEGERS).map(np.int32)))
        if has_score and draw(st.booleans()):
            return "score"
        return ("f:i", draw(st.sampled_from(list(OPERATIONS["f:i"]))), draw(expressions("i", 0)))
    choices = [x for x in _MEANINGS if x[0][0] == kind and (depth > 0 or "b" not in x[0][2:])]
    key, name = draw(st.sampled_from(choices))
    return (key, name, *(draw(expressions(x, depth - 1, has_score)) for x in key[2:]))


def _value(tree, arguments, side):
    if isinstance(tree, tuple):
        return _MEANINGS[tree[:2]][side](*(_value(x, arguments, side) for x in tree[2:]))
    return arguments[tree] if isinstance(tree, str) else (jnp, np)[side].asarray(tree)


def _named(arguments):
    return dict(zip(("score", "b", "h", "q", "kv")[-len(arguments) :], arguments, strict=True))


def in_jax(tree):
    return lambda *arguments: _value(tree, _named(arguments), 0)


def in_numpy(tree, *arguments):
    with np.errstate(all="ignore"):
        return np.broadcast_to(_value(tree, _named(arguments), 1), np.broadcast(*arguments).shape)
