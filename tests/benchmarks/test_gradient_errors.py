import numpy as np
import pytest

from benchmarks import gradient_errors
from tests.backends.test_precise_gradients import with_sink
from tests.harness import normal


@pytest.mark.usefixtures("on_cpu")
def test_saved_activations_show_what_precise_gradients_mend(tmp_path, capsys):
    call = with_sink(12, T=128, S=128)
    layers = [call["query"], call["key"], call["value"], normal(call["query"].shape, seed=9)]
    np.savez(tmp_path / "saved.npz", *(x.view(np.uint16) for x in layers))
    gradient_errors.main(["--activations", str(tmp_path / "saved.npz")])
    rows = capsys.readouterr().out.splitlines()[-3:]
    plain, default, imprecise = (float(row.split("|")[2].split("%")[0]) for row in rows)
    assert imprecise > 10 * plain and default < 2 * plain
