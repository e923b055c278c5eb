"""`make demo`, for a few steps."""

import jax
import numpy as np
import pytest

from examples import train


def test_the_loss_falls_as_it_does_with_jax_nn(capsys):
    losses = train.main(["--steps", "20"])
    ours = losses["jax_sdpa"]
    assert ours[-1] < ours[0] - 1.5
    on_cpu = jax.default_backend() == "cpu"
    # A GPU trains in bfloat16, whose rounding differs between implementations.
    np.testing.assert_allclose(ours, losses["jax.nn"], rtol=1e-3 if on_cpu else 2e-2)
    words = " ".join(capsys.readouterr().out.split())
    assert f"back end {'xla' if on_cpu else 'cuda'}" in words
    assert f"20 of 20 {np.mean(ours[-2:]):.4f}" in words


def test_a_named_file_is_read_as_bytes(tmp_path):
    (tmp_path / "text").write_bytes(b"caf\xe9 \xff")
    assert train.read_text(tmp_path / "text", 5).tobytes() == b"caf\xe9 \xff"


@pytest.mark.parametrize(("name", "message"), [("short", "has 3 bytes"), ("absent", "No such")])
def test_an_unusable_file_is_named(name, message, tmp_path, capsys):
    (tmp_path / "short").write_text("abc")
    with pytest.raises(SystemExit):
        train.main(["--text", str(tmp_path / name)])
    error = capsys.readouterr().err
    assert name in error and message in error


def test_a_sharded_sequence_trains_to_the_loss_of_one_device(capsys):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    alone, sharded = (train.main(["--steps", "8", "--shards", x]) for x in "14")
    assert "all_to_all among 4 devices" in capsys.readouterr().out
    np.testing.assert_allclose(sharded["jax_sdpa"], alone["jax_sdpa"], rtol=1e-4)
