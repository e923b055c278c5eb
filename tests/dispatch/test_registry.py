"""An entry gets only what it declares, and `explain` gives each refusal."""

import dataclasses

import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.core import passes
from jax_sdpa.core.problem import Problem
from jax_sdpa.dispatch import choice, registry
from tests.cuda.calls import Call, array, dense, fp8, programs
from tests.cuda.jobs import job_of, task_of
from tests.dispatch.entries import replace_entry

pytestmark = pytest.mark.quick
H100 = Config(target="H100")


def without(monkeypatch, name, feature):
    replace_entry(
        monkeypatch, name, lambda x: dataclasses.replace(x, features=x.features - {feature})
    )


@pytest.mark.parametrize(
    ("feature", "option", "reason"),
    [
        ("sinks", {"sinks": array(16)}, "it does not take an array of sinks"),
        ("soft_cap", {"logits_soft_cap": 9.0}, "it does not take soft_cap"),
        ("bfloat16", {}, "it takes other dtypes, not bfloat16"),
    ],
)
def test_a_feature_that_an_entry_does_not_declare_is_refused(monkeypatch, feature, option, reason):
    call = dense(**option, config=H100)
    assert jax_sdpa.explain(**call).details["entry"] == "sm90/forward"
    without(monkeypatch, "sm90/forward", feature)
    plan = jax_sdpa.explain(**call)
    assert plan.details["entry"] == "sm80/forward"
    assert f"not sm90/forward {reason}" in " ".join(str(plan).split())


def test_each_pass_takes_its_own_entry(monkeypatch):
    without(monkeypatch, "sm90/backward", "window")
    call = Call(dense(T=512, is_causal=True, config=H100))
    launches = [x for y in programs(call.train, call.arrays, None) for x in y.launches]
    assert [x.kernel.source for x in launches if x.kernel.source.startswith("sm")] == [
        "sm90/forward.cu",
        "sm80/backward.cu",
    ]


def test_a_new_field_is_refused_by_every_entry_until_one_declares_it():
    newer = dataclasses.make_dataclass(
        "Newer", [("gate", bool, False)], bases=(Problem,), frozen=True
    )
    task = task_of(job_of(**dense()))
    assert not choice.choose(dataclasses.replace(task, problem=newer(1.0))).is_xla
    with pytest.raises(ValueError, match="XLA path, since it does not take gate, and no kernel"):
        choice.choose(dataclasses.replace(task, problem=newer(1.0, gate=True)))


def test_eight_bit_products_are_refused_beside_a_bias():
    facts = jax_sdpa.explain(**fp8(dense(128, bias=array(4096))), config=H100).details
    assert facts["products"] == "widened to bfloat16"
    assert facts["refusals"]["sm90/fp8_forward"] == "it does not take an array of bias"


def test_every_pass_ends_on_the_xla_path():
    last = {x.pass_name: x for x in registry.ENTRIES if not x.pass_name.endswith("_gradient")}
    assert len(last) == len(passes.BY_NAME) and not any(x.cards for x in last.values())
    assert len({x.name for x in registry.ENTRIES}) == len(registry.ENTRIES)
