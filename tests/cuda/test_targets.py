"""`Config(target=...)`: planning and compiling for a card that is not there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.core.cards import CARDS
from jax_sdpa.cuda.runtime import compiler, device, ffi
from tests.cuda.calls import Call, dense, lower
from tests.harness import inputs
from tests.sharding import support

KERNELS = {7: None, 8: "sm80", 9: "sm90", 10: "cudnn", 12: "sm80"}


@pytest.mark.parametrize("name", CARDS)
def test_explain_plans_for_the_named_card(name):
    found = jax_sdpa.explain(**dense(128, is_causal=True, config=Config(target=name)))
    if kernel := KERNELS[CARDS[name].capability[0]]:
        assert (found.backend, found.details["kernel"]) == ("cuda", kernel)
    else:
        assert found.backend == "xla" and CARDS[name].name in found.details["why"]


@pytest.mark.parametrize("name", ["A200", "a100", 80, ["A100"]])
def test_an_unknown_card_is_refused_with_the_known_ones(name):
    with pytest.raises(ValueError, match=r"Config\.target must be one of .*'A100'.*'B200'"):
        Config(target=name)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "architecture"), [("A100", "sm_80"), ("L4", "sm_89")])
def test_an_export_carries_the_named_cards_code(name, architecture, monkeypatch):
    compiled, compile_kernel = [], compiler.compile_kernel

    def record(*arguments):
        compiled.append(compile_kernel(*arguments))
        return compiled[-1]

    monkeypatch.setattr(compiler, "compile_kernel", record)
    call = Call(dense(64, T=256, config=Config(target=name)))
    allow = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET_NAME)]
    export = jax.export.export(jax.jit(call.forward), platforms=["cuda"], disabled_checks=allow)
    module = export(call.arrays).mlir_module_serialized
    assert compiler.architecture(CARDS[name]) == architecture
    assert compiled and CARDS[name].name.encode() in module
    assert b"sm_90" not in module
    for code in compiled:
        # CUDA 12's cubins do not spell out their architecture, but ptxas's log does.
        assert f"for '{architecture}'" in code.log and code.cubin in module


def test_a_call_on_auto_axes_keeps_its_target():
    sharding = jax.NamedSharding(support.make_mesh("A", data=2), jax.P("data"))
    call = Call(dense(64, config=Config(target="L4")))
    text = lower(jax.jit(call.forward, in_shardings=sharding), call.arrays).as_text()
    assert "jax_sdpa_partition" in text and "NVIDIA L4" in text and "H100" not in text


def test_a_target_changes_nothing_on_a_cpu(on_cpu):
    call = inputs(40, dtype=jnp.float32)
    named = jax_sdpa.attention(**call, config=Config(target="A100"))
    np.testing.assert_array_equal(named, jax_sdpa.attention(**call))


@pytest.mark.backends("sm80", "emulated-sm80")
def test_autotune_refuses_another_card(backend):
    with pytest.raises(ValueError, match=r"card at hand, .*target='RTX 5090'"):
        jax_sdpa.autotune(**inputs(64), config=Config(target="RTX 5090"))


@pytest.mark.gpu
def test_a_launch_on_the_wrong_card_names_both():
    at_hand, call = device.current_target(), inputs(64)
    name = "H100" if at_hand.capability[0] == 8 else "A100"
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"for NVIDIA {name}.*is {at_hand.name}"):
        jax_sdpa.attention(**call, config=Config(target=name)).block_until_ready()
    assert np.isfinite(np.float32(jax_sdpa.attention(**call, implementation="cuda"))).all()
