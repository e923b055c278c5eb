"""XLA's flags for determinism act as `Config(deterministic=True)`."""

import jax
import numpy as np
import pytest

import jax_sdpa

X = np.ones((1, 2, 1, 8), np.float32)
OPS, EXCLUDE = "--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops"


@pytest.fixture
def set_flags(monkeypatch):
    jax.devices()  # XLA has read its flags by now, so only jax_sdpa sees the new ones
    return lambda flags: monkeypatch.setenv("XLA_FLAGS", flags)


def is_deterministic(attend=jax_sdpa.attention):
    return "deterministic=True" in str(jax.make_jaxpr(lambda x: attend(x, x, x))(X))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (OPS, True),
        (f" --other=1\t{EXCLUDE}=True", True),
        (f"{OPS}='1'", True),
        (f'{OPS}=false {OPS}="true"', True),
        (f"{OPS} {EXCLUDE}=false", True),
        (f"{OPS} {OPS}=0", False),
        (f"{EXCLUDE}=FALSE", False),
        (f"--xla_dump_to='a {OPS}'", False),
        ("", False),
    ],
)
def test_spellings(set_flags, flags, expected):
    set_flags(flags)
    assert is_deterministic() == expected


def test_a_file_of_flags_reaches_every_entry_point(set_flags, tmp_path, on_cpu):
    (tmp_path / "flags").write_text(f"--other\n{OPS}=true\n")
    set_flags(str(tmp_path / "flags"))

    def in_shards(*arrays):
        return jax_sdpa.context_parallel_attention(*arrays, axis_name="i")

    assert is_deterministic(jax.vmap(in_shards, axis_name="i"))
    with pytest.warns(RuntimeWarning, match="nothing to tune"):
        assert jax_sdpa.autotune(X, X, X).deterministic
