"""Which calls cuDNN gets, and what surrounds it. On a GPU the common suite runs on it too."""

import collections
import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.cuda.cudnn import fmha
from jax_sdpa.cuda.kernels import passes
from jax_sdpa.cuda.runtime import compiler, device, ffi
from tests import emulator, harness
from tests.cuda.calls import Call, array, dense, ints, lower
from tests.harness import Backend, check, inputs

FORWARD, BACKWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"
B200 = Config(target="B200")
IMPRECISE = Config(target="B200", precise_gradients=False)

TAKEN = {
    "plain": {},
    "cross": {"S": 77},
    "causal-gqa": {"K": 4, "is_causal": True},
    "window": {"is_causal": True, "local_window_size": 127},
    "window-that-hides-nothing": {"local_window_size": 4095},
    "offset-that-cancels": {"local_window_size": (9, 5), "query_offset": -5},
    "residual": {"return_residual": True, "residual_layout": "NBT"},
    "float16": {"dtype": jnp.float16},
}
LEFT = {
    "an array of bias": {"bias": array(1, 16, 4096, 4096)},
    "an array of mask": {"mask": array(1, 1, 4096, 4096, dtype=bool)},
    "an array of key lengths": {"key_value_seq_lengths": ints(2)},
    "an array of query segments": {"segment_ids": ints(2, 4096)},
    "an array of sinks": {"sinks": array(16)},
    "an array of scale": {"scale": array()},
    "soft_cap": {"logits_soft_cap": 30.0},
    "score_mod": {"score_mod": lambda score, b, h, q, kv: score * 2},
    "return_max_logits": {"return_max_logits": True},
    "positive scale": {"scale": -0.1},
    "not float32": {"dtype": jnp.float32},
    "one head dim": {"V": 64},
    "two queries and keys": {"S": 1},
    r"2\^31 elements": {"B": 256},
    "one mask is causal": {"local_window_size": 127},
    "as many queries as keys": {"S": 8192, "is_causal": True},
    "no offset": {"is_causal": True, "query_offset": -1},
    "any window": {"is_causal": True, "local_window_size": (-1, 0)},
}


def kernel_of(config, **options):
    return jax_sdpa.explain(**dense(128, **options), config=config).details["kernel"]


@pytest.mark.parametrize("name", TAKEN)
def test_it_is_the_default_on_blackwell_alone(name):
    kernels = [kernel_of(Config(target=x), **TAKEN[name]) for x in ("B200", "H100", "RTX 5090")]
    assert kernels == ["cudnn", "sm90", "sm80"]


@pytest.mark.parametrize("reason", LEFT)
def test_other_calls_stay_on_our_kernels_and_cannot_ask_for_it(reason):
    assert kernel_of(B200, **LEFT[reason]) in ("sm80", "decode")
    with pytest.raises(ValueError, match=f'kernel="cudnn".* cannot be honoured: .*{reason}'):
        kernel_of(Config(target="B200", kernel="cudnn"), **LEFT[reason])


@pytest.mark.parametrize(
    "fields",
    [{"kernel": "sm80"}, {"block_q": 64}, {"batch_invariant": True}],
    ids=str,
)
def test_a_config_for_our_kernels_is_honoured_on_blackwell(fields):
    assert kernel_of(Config(target="B200", **fields)) == "sm80"


def test_decoding_stays_on_our_kernels():
    assert kernel_of(B200, T=4, S=4096) == "decode"


@pytest.fixture
def no_compiling(monkeypatch):
    nothing = compiler.Compiled(b"", "")
    monkeypatch.setattr(compiler, "compile_kernels", lambda every, _: dict.fromkeys(every, nothing))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"config": B200}, []),
        ({"config": Config(target="B200", kernel="cudnn")}, []),
        ({"config": IMPRECISE}, [FORWARD, BACKWARD]),
        ({"config": IMPRECISE, "dtype": jnp.float16}, [FORWARD]),
        ({"config": IMPRECISE, "return_residual": True}, [FORWARD]),
        ({"config": dataclasses.replace(IMPRECISE, deterministic=True)}, [FORWARD]),
    ],
    ids=["precise", "asked-for", "plain", "float16", "cotangent-of-the-residual", "deterministic"],
)
def test_which_passes_it_gets(no_compiling, options, targets):
    call = Call(dense(128, K=4, is_causal=True, local_window_size=99, **options))
    text = lower(call.train, call.arrays).as_text()
    assert re.findall(r"@\"?(__cudnn\$\w+)", text) == targets
    assert len(re.findall(r"sliding_window_length\W+(?:22\W+)?100\b", text)) == len(targets)
    assert text.count(f"@{ffi.TARGET_NAME}") == 2


def test_explain_says_when_imprecise_gradients_would_be_faster():
    facts = jax_sdpa.explain(**dense(128), config=B200).details
    assert facts["backward"] == "sm80/backward" and "precise_gradients=False" in facts["faster"]
    for config in (IMPRECISE, Config(target="H100")):
        assert "faster" not in jax_sdpa.explain(**dense(128), config=config).details


def passes_on(monkeypatch, capability, version, **options):
    """Which passes of a gradient cuDNN gets, on a machine with that card and that version."""
    card = dataclasses.replace(device.target_named("B200"), capability=capability)
    monkeypatch.setattr(device, "current_target", lambda: card)
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    monkeypatch.setattr(compiler, "check_available", lambda _: None)
    monkeypatch.setattr(fmha, "check_cudnn_version", lambda: version)
    call = Call(dense(128, **options, config=Config(precise_gradients=False)))
    jax.clear_caches()
    return re.findall(r"@\"?(__cudnn\$\w+)", lower(call.train, call.arrays).as_text())


@pytest.mark.parametrize(
    ("capability", "version", "keys", "expected"),
    [
        ((10, 0), 92400, 4000, [FORWARD, BACKWARD]),
        ((10, 3), 91100, 4096, [FORWARD, BACKWARD]),
        ((10, 3), 91002, 4096, []),
        ((10, 7), 92400, 4096, []),
        ((10, 0), 91500, 4000, [FORWARD]),
    ],
)
def test_it_runs_only_where_it_is_known_to_be_right(
    no_compiling, monkeypatch, capability, version, keys, expected
):
    assert passes_on(monkeypatch, capability, version, S=keys) == expected


@pytest.mark.parametrize("name", ["check_is_flash_attention", "_dot_product_attention_fwd_p"])
def test_a_refusal_from_jax_falls_back_to_our_kernels(no_compiling, monkeypatch, name):
    def refuse(*_, **__):
        raise NotImplementedError("not today")

    refuse.bind = refuse
    monkeypatch.setattr(fmha, name, refuse)
    assert FORWARD not in passes_on(monkeypatch, (10, 0), 92400)
    facts = jax_sdpa.explain(**dense(128), config=B200).details
    assert facts["kernel"] == "sm80" and "not today" in facts["refusals"]["cudnn/forward"]


def test_xlas_determinism_flag_keeps_it_from_the_backward_pass(no_compiling, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    assert passes_on(monkeypatch, (10, 0), 91700) == [FORWARD]


def test_an_export_that_names_no_card_needs_only_our_call(no_compiling, monkeypatch):
    monkeypatch.setattr(device, "current_target", lambda: device.target_named("B200"))
    call = Call(dense(128))
    assert FORWARD in lower(call.forward, call.arrays).as_text()
    allow = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET_NAME)]
    export = jax.export.export(jax.jit(call.forward), platforms=["cuda"], disabled_checks=allow)
    assert FORWARD not in export(call.arrays).mlir_module()


@pytest.fixture
def runs(monkeypatch):
    """Puts `jax.nn` in cuDNN's place and the emulator in the card's, and counts what runs."""
    counts = collections.Counter()

    def counted(name, function):
        def run(*args, **kwargs):
            jax.debug.callback(lambda: counts.update([name]))
            return function(*args, **kwargs)

        return run

    def attend(vectors, *, scale, mask_type, sliding_window_length, **_):
        out, residual = jax.nn.dot_product_attention(
            *map(jnp.float32, vectors),
            scale=scale,
            is_causal=mask_type.name == "CAUSAL",
            local_window_size=sliding_window_length and (sliding_window_length - 1, 0),
            return_residual=True,
        )
        return out.astype(vectors[0].dtype), residual.mT

    def pull_back(*arrays, **parameters):
        *_, residual, out, d_out = arrays
        found, function, own = jax.vjp(lambda x: attend(x, **parameters), arrays[:3], has_aux=True)
        # The saved results must come in cuDNN's layout.
        is_right = jnp.allclose(residual, own, 1e-4) & jnp.allclose(out, found, atol=0.05)
        return [jnp.where(is_right, x, jnp.nan) for x in function(d_out)[0]]

    forward = counted("forward", lambda *arrays, **parameters: attend(arrays[:3], **parameters))
    monkeypatch.setattr(fmha, "_dot_product_attention_fwd_p", types.SimpleNamespace(bind=forward))
    backward = counted("backward", pull_back)
    monkeypatch.setattr(fmha, "_dot_product_attention_bwd_p", types.SimpleNamespace(bind=backward))
    run = passes.run

    def own(job, problem, arrays, add_launches):
        name = f"own {type(arrays).__name__.lower()}"
        return counted(name, run)(job, problem, arrays, add_launches)

    monkeypatch.setattr(passes, "run", own)
    with emulator.activate("sm80"):
        yield counts
    jax.clear_caches()


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("largest", "with_residual", "expected"),
    [
        (1, False, {"forward", "backward"}),
        (1, True, {"forward", "own backward"}),
        (3000, False, {"forward", "own forward", "own backward"}),
        (-112, False, {"forward", "own backward"}),
    ],
    ids=["ordinary", "cotangent-of-the-residual", "huge-logits", "low-logits"],
)
def test_our_kernels_take_over_where_it_would_be_wrong(runs, largest, with_residual, expected):
    call = inputs(128, B=(2, 3)) | {"is_causal": True, "local_window_size": 20}
    call["key"][..., 0] = 8
    call["query"][1, 2, 33, 1, 0] = largest
    given = harness.cotangents(call) | ({} if with_residual else {"d_residual": None})
    check(Backend("cudnn"), **call, **given, residual_layout="NTB")
    jax.effects_barrier()
    assert set(runs) == expected


@pytest.mark.emulator
def test_vmap_over_the_queries_alone_fills_a_residual_buffer(runs):
    call, buffer = inputs(70, B=(3, 2)), np.ones((2, 4, 90), np.float32)
    options = {"return_residual": True, "residual_layout": "BNT", "residual_out": buffer}
    options |= {"key": call["key"][0], "value": call["value"][0], "residual_start": (0, 0, 9)}
    found, expected = (
        jax.vmap(lambda query, name=name: Backend(name).attention(query, **options))(call["query"])
        for name in ("cudnn", "xla")
    )
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=0.02)
    jax.effects_barrier()
    assert set(runs) == {"forward"}


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 0, 100])
def test_a_cotangent_of_the_residual_on_a_card(window):
    call = inputs(333, H=128) | {"is_causal": True, "local_window_size": window}
    check(Backend("cudnn"), **call, **harness.cotangents(call))
    check(Backend("cudnn"), **call)
