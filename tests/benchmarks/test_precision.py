import pytest

import jax_sdpa
from benchmarks import precision


@pytest.mark.usefixtures("on_cpu")
def test_the_check_tells_full_precision_from_less():
    w = precision.Workload("tiny", (1, 48, 2, 16), causal=True, precision="highest")
    arrays = precision.arrays_of(w)
    (out,) = precision.step(w, jax_sdpa.attention, False, *arrays)
    assert precision.error_ratio(w, arrays, out) < 4
    with pytest.raises(RuntimeError, match="ours is off by"):
        precision.error_ratio(w, arrays, out.astype("float16"))
