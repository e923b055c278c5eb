"""The benchmark's method, on tiny workloads and with a stand-in for CUPTI."""

import dataclasses
import functools
import json
import xml.etree.ElementTree

import jax
import numpy as np
import pytest

import jax_sdpa
from benchmarks import (
    contender,
    measure,
    peers_jax,
    peers_torch,
    report,
    run,
    tables,
    timing,
    workloads,
)


def tiny(name, group="masked", **fields):
    sizes = {"batch": 2, "q_len": 24, "kv_len": 24, "heads": 6, "kv_heads": 3, "head_dim": 8}
    return workloads.Workload.of(name=name, group=group, **sizes | fields)


PADDED = tiny("padded", lengths=[24, 7], bias="per-head", mask="lower-triangle")
PACKED = tiny("packed", causal=True, window=6, documents=[5, 16, 3])
DECODE = tiny("decode", "decode", q_len=3, kv_len=32, causal=True, lengths=[32, 9])
CAPPED = tiny("capped", soft_cap=0.5, value_dim=16, kv_heads=1)
CROSS = tiny("cross", "dense", kv_len=7)
PEAKED = tiny("peaked", "awkward", q_len=5, logit_std=4)


@pytest.fixture
def cheap_method(monkeypatch):
    monkeypatch.setattr(workloads, "ROTATION_BYTES", 2 * DECODE.cache_bytes())
    monkeypatch.setattr(timing, "kernel_times", lambda calls: {"kernel": 1.0})


def results_of(workload, contenders, pass_name):
    (row,) = measure.measure(measure.prepare([workload], contenders, [pass_name]))
    return row["results"]


@pytest.mark.parametrize(
    "workload", [PADDED, PACKED, DECODE, CAPPED, CROSS, PEAKED], ids=lambda w: w.name
)
def test_contenders_agree_with_the_reference(cheap_method, workload):
    contenders = {"ours": contender.ours(implementation="xla")}
    if workload is not CAPPED:
        contenders["xla"] = peers_jax.xla
    if workload is DECODE:
        contenders["paged"] = contender.ours(page_size=16, implementation="xla")
    for name, result in results_of(workload, contenders, workload.passes[-1]).items():
        assert "errors" in result, (name, result)
        assert len(result["errors"]) == (1 if workload is DECODE else 4 + bool(workload.bias))
        assert not result["wrong_gradients"], (name, result)
        assert all(error > 0 for error in result["errors"].values())


def test_wrong_results_are_caught_and_failures_spare_the_rest(cheap_method):
    def spoiled(index, factor, workload, train):
        def bind(inputs):
            results = list(right.bind(inputs)())
            results[index] = results[index].at[-1, :, -1].multiply(factor)
            return lambda: results

        return [contender.Variant(bind)]

    (right,) = peers_jax.xla(PACKED, True)
    contenders = {
        "right": lambda workload, train: [right],
        "nan": functools.partial(spoiled, 0, np.nan),
        "jax_sdpa": functools.partial(spoiled, 2, 1.1),
        "peer": functools.partial(spoiled, 2, 1.1),
        "crash": lambda workload, train: 1 / 0,
        "fa3": peers_jax.fa3,
    }
    results = results_of(PACKED, contenders, "train")
    assert list(tables.times({"results": results})) == ["right", "peer"]
    assert results["peer"]["wrong_gradients"] and not results["right"]["wrong_gradients"]
    assert "out nan" in results["nan"]["failed"]
    assert "WrongResult" in results["jax_sdpa"]["failed"]
    assert "ZeroDivisionError" in results["crash"]["failed"]
    assert "head dim 128" in results["fa3"]["unsupported"]


def test_a_fallback_to_xla_is_a_failure(cheap_method):
    too_wide = tiny("wide", head_dim=512)
    assert (
        "failed" in results_of(too_wide, {"ours": contender.parse_ours("default")}, "fwd")["ours"]
    )


def test_small_caches_rotate(cheap_method):
    keys = [np.asarray(inputs.key).tobytes() for inputs in workloads.make_inputs(DECODE)]
    assert len(set(keys)) == 3


def test_logit_std_multiplies_only_the_queries():
    (peaked,) = workloads.make_inputs(PEAKED)
    (flat,) = workloads.make_inputs(dataclasses.replace(PEAKED, logit_std=1.0))
    assert peaked.query.dtype == flat.query.dtype
    np.testing.assert_array_equal(peaked.query, 4 * flat.query)
    np.testing.assert_array_equal(peaked.key, flat.key)


def test_time_is_the_median_of_interleaved_rounds(monkeypatch):
    order, durations = [], iter([5.0, 1.0, 1.0, 90.0, 7.0, 1.0])

    def kernel_times(calls):
        order.append("".join(call() for call in calls))
        return {"main": next(durations), "helper": 0.5}

    monkeypatch.setattr(timing, "kernel_times", kernel_times)
    times = timing.time_calls({"a": [lambda: "a"], "b": [lambda: "b", lambda: "B"]}, rounds=3)
    assert order == ["aaa", "bBbB", "bBbB", "aaa", "aaa", "bBbB"]
    assert times["a"] == timing.Timing(7.5, {"main": 7.0, "helper": 0.5}, [5.5, 90.5, 7.5])


def test_work_counts_what_is_visible():
    assert len(workloads.load()) == 38
    (causal,) = workloads.load(["mha-2k"])
    assert causal.flops(train=True) == 3.5 * 4 * 128 * 16 * 8 * (2048 * 2049 // 2)
    assert PACKED.flops(train=False) == 4 * 8 * 6 * 2 * (15 + (28 + 9 * 7) + 6)
    assert CROSS.flops(train=False) == 4 * 8 * 6 * 2 * 24 * 7
    (sparse,) = workloads.load(["decode-empty-*"])
    assert sparse.cache_bytes() == 8 * 1000 * 8 * 128 * 2 * 2


def saved_run(path, rows, device="NVIDIA H100"):
    def row(name, times):
        results = {
            who: {"microseconds": time} if time else {"failed": "wrong"}
            for who, time in times.items()
        }
        workload = {"name": name, "group": "dense", "dtype": "bfloat16", "head_dim": 64}
        return {"workload": workload, "pass": "fwd", "flops": 1e9, "results": results}

    heading = {"format": tables.FORMAT, "device": device, "versions": {}, "commands": ["run"]}
    path.write_text(json.dumps(heading | {"rows": [row(*item) for item in rows.items()]}))
    return str(path)


def test_report_shows_means_losses_and_failures(tmp_path):
    first = {
        "won": {"jax_sdpa": 10, "cuDNN": 160, "FA3": 80},
        "lost": {"jax_sdpa": 1, "cuDNN": 999},
        "broken": {"jax_sdpa": None, "cuDNN": 5},
    }
    files = [
        saved_run(tmp_path / "first.json", first),
        saved_run(tmp_path / "again.json", {"lost": {"jax_sdpa": 20, "cuDNN": 20, "FA3": 10}}),
    ]
    page, chart, readme = (tmp_path / name for name in ("page.md", "chart.svg", "README.md"))
    page.write_text("Before\n<!-- results: main -->\nstale\n<!-- end of main -->\nAfter\n")
    readme.write_text("<!-- results: headline -->\n<!-- end of headline -->\n")
    report.main([*files, "--page", str(page), "--chart", str(chart), "--readme", str(readme)])
    assert "| dense | 2.00 | - | 4.00 | - |\n\n![" in readme.read_text()
    assert "](chart.svg)" in readme.read_text()
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("After\n") and "stale" not in text
    assert "| jax_sdpa | fastest peer | 2.000 | 0.50 (lost) | 2 of 3 |" in text
    assert "| jax_sdpa | cuDNN | 4.000 | 1.00 (lost) | 2 of 3 |" in text
    assert "| won | fwd | **10.0** | 160 | 80.0 | 8.00 | 100 TFLOP/s |" in text
    assert "| broken | fwd | failed | **5.0** | - | - | - |" in text
    labels = set(xml.etree.ElementTree.parse(chart).getroot().itertext())
    assert {"won", "8.00", "0.50", "no time"} <= labels


def test_a_page_with_a_summary_states_its_card_and_its_means_once(tmp_path):
    page = tmp_path / "page.md"
    sections = {"main": "H200", "same": "H200", "other": "H100"}
    marks = (f"<!-- results: {x} -->\n<!-- end of {x} -->\n" for x in ("summary", *sections))
    page.write_text("".join(marks))
    for section, card in sections.items():
        saved = saved_run(tmp_path / "run.json", {section: {"jax_sdpa": 1, "FA3": 2}}, card)
        report.main([saved, "--page", str(page), "--section", section])
    summary, main, same, other, _ = page.read_text().split("<!-- end of ")
    assert "H200" in summary and "2.00 (main)" in summary
    assert "H200" not in main + same and "2.00 (main)" not in main and "| main | fwd |" in main
    assert "2.00 (same)" in same and "H100" in other


def test_without_peers_the_last_column_is_held_against_the_first(tmp_path, capsys):
    rows = {
        "slower": {"jax_sdpa": 10, "jax_sdpa (a=1)": 40, "jax_sdpa (b=1)": 20},
        "broken": {"jax_sdpa": 10, "jax_sdpa (a=1)": 40, "jax_sdpa (b=1)": None},
    }
    report.main([saved_run(tmp_path / "run.json", rows)])
    text = capsys.readouterr().out
    assert "| slower | fwd | **10.0** | 40.0 | 20.0 | 0.50 | 50 TFLOP/s |" in text
    assert "| broken | fwd | **10.0** | 40.0 | failed | - | - |" in text
    assert "are those of jax_sdpa (b=1), and the speed-up is over jax_sdpa." in text
    assert "fastest peer" not in text


def test_report_refuses_to_mix_cards_or_to_overwrite_an_unmarked_page(tmp_path, capsys):
    rows = {"row": {"jax_sdpa": 1}}
    h100, h200 = (saved_run(tmp_path / f"{card}.json", rows, card) for card in ("H100", "H200"))
    page = tmp_path / "page.md"
    page.write_text("Prose\n")
    for arguments, message in ([h100, h200], "not an H100"), ([h100], "<!-- results: main -->"):
        with pytest.raises(SystemExit):
            report.main([*arguments, "--page", str(page)])
        assert message in capsys.readouterr().err
    assert page.read_text() == "Prose\n"


def test_the_command_writes_results_and_fails_when_we_do(cheap_method, monkeypatch, tmp_path):
    def broken(*args, **kwargs):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(run, "require_gpu", lambda: None)
    monkeypatch.setattr(workloads, "load", lambda *selection: [DECODE])
    monkeypatch.setattr(jax_sdpa, "attention", broken)
    assert run.main(["--peers", "xla", "--output", str(tmp_path / "new" / "out.json")]) == 1
    saved = json.loads((tmp_path / "new" / "out.json").read_text())
    assert saved["device"] == jax.devices()[0].device_kind
    assert saved["rows"][0]["results"]["jax_sdpa"] == {"failed": "RuntimeError: no kernel"}
    assert "| decode | fwd | failed | **1.0** |" in (tmp_path / "new" / "out.md").read_text()


def test_fa3_declines_wide_heads():
    wide = next(w for w in workloads.load() if w.group == "wide")
    with pytest.raises(contender.Unsupported, match="up to 256"):
        peers_torch.fa3(wide, train=False)


def test_fa4_refuses_only_what_it_lacks():
    refused = set()
    for workload in [*workloads.load(), CAPPED]:
        for name in workload.passes:
            try:
                peers_torch.fa4(workload, name == "train")
            except contender.Unsupported:
                refused.add((workload.name, name))
    lacking = ("boolean-mask", "t5-bias", "triangle-384-d32", "gemma4-8k-d512", "vae-16k-d512")
    assert refused == {("capped", "train"), *((x, y) for x in lacking for y in ("fwd", "train"))}


def test_compile_only_calls_what_compiles_when_called(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    called = []

    def peer(title, call, compiles_when_called, module="jax"):
        variant = contender.Variant(lambda inputs: call, compiles_when_called=compiles_when_called)
        return run.Peer(title, lambda workload, train: [variant], module, False)

    peers = {
        "broken": peer("Broken", lambda: 1 / 0, True),
        "late": peer("Late", lambda: called.append("late"), True),
        "early": peer("Early", lambda: called.append("early"), False),
        "absent": peer("Absent", lambda: called.append("absent"), True, "no_such_package.part"),
    }
    monkeypatch.setattr(run, "PEERS", peers)
    monkeypatch.setattr(run, "require_gpu", lambda: None)
    monkeypatch.setattr(workloads, "load", lambda *selection: [DECODE])
    assert run.main(["--compile-only", "--ours", "--peers", "all"]) == 1
    assert called == ["late"]
    printed = capsys.readouterr().out
    assert "decode fwd: Broken FAILED: ZeroDivisionError" in printed
    assert "Leaving out Absent" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "lama*"], "no workload matches 'lama*'"),
        (["--ours", "tile=64"], "'tile=64' is not NAME=VALUE"),
        (["--ours", "kernel=sm70"], "Config.kernel must be"),
        (["--groups", "decode", "--passes", "train"], "no workload has"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        run.main(arguments)
    assert message in capsys.readouterr().err
