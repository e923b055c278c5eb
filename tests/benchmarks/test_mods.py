import dataclasses

import jax
import pytest

import jax_sdpa
from benchmarks import mods
from benchmarks.workloads import generator

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize("workload", mods.WORKLOADS[1:3], ids=lambda x: x.name)
def test_the_check_tells_right_results_from_wrong(workload):
    w = dataclasses.replace(workload, batch=1, q_len=192, kv_len=192, heads=2, kv_heads=2)
    inputs = generator(w)(0)

    def results(**functions):
        def attend(query):
            return jax_sdpa.attention(query, *inputs[1:3], is_causal=w.causal, **functions)

        out, pull_back = jax.vjp(attend, inputs.query)
        return out, *pull_back(inputs.d_out)

    mods.check(w, inputs, results(**mods.mods_of(w, jax.numpy.asarray(mods.capture_of(w)))))
    with pytest.raises(RuntimeError, match="is off by"):
        mods.check(w, inputs, results())
