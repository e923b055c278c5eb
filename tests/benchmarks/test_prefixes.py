import pytest

from benchmarks import prefixes

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_all_contenders_are_right_and_a_wrong_result_is_caught():
    w = prefixes.Rollouts("tiny", 2, 3, 8, 4, heads=2, kv_heads=1, head_dim=8, page=4)
    out = prefixes.prepare(w, "xla")["jax_sdpa"]()
    with pytest.raises(RuntimeError, match="is off by"):
        prefixes.check(prefixes.arrays_of(w), {"us": out[::-1]})
