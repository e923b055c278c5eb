"""autotune: what it times, what it chooses, and the table that remembers it."""

import concurrent.futures
import dataclasses
import functools
import json
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sdpa
from jax_sdpa import Config
from jax_sdpa.api import samples
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.passes import Forward
from jax_sdpa.cuda.kernels import storage
from jax_sdpa.cuda.kernels.planner import KernelPlanner
from jax_sdpa.cuda.runtime import device
from jax_sdpa.dispatch import autotune_cache, tuner
from tests.cuda.jobs import chosen_plan, job_of, plans_of, shapes, stand_in, task_of
from tests.harness import check, inputs
from tests.sharding import support

on_kernels = pytest.mark.backends("gpu", "emulated-sm80")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """A table of the test's own. Compiled kernels stay in the usual cache."""
    monkeypatch.setattr(autotune_cache, "path", lambda: tmp_path / "autotune.json")
    return autotune_cache.path()


@pytest.fixture
def few_plans(monkeypatch):
    """Two candidates for each pass, and one copy of the data, which an emulator can afford."""
    every = tuner.contenders
    monkeypatch.setattr(tuner, "contenders", lambda task: every(task)[:2])
    monkeypatch.setattr(tuner, "MOST_COPIES", 1)
    monkeypatch.setattr(tuner, "ROUNDS", 2)


def make_the_last_plan_fastest(monkeypatch):
    def race(programs, batches, on_round):
        return {tiling: 1 / (1 + index) for index, tiling in enumerate(programs)}

    monkeypatch.setattr(tuner, "_race", race)


@on_kernels
def test_given_shapes_it_times_work_that_visits_every_block(backend, few_plans, monkeypatch):
    """Values that are 1 in the column of their block of 16 keys show which blocks were read."""
    keys, timed = 512, []
    clock = tuner.seconds
    monkeypatch.setattr(tuner, "seconds", lambda *run: timed.append(run) or clock(*run))
    jax_sdpa.autotune(
        **shapes(2, keys, B=2, N=4, K=1, H=32),
        mask=stand_in(2, 1, 2, keys, dtype=bool),
        segment_ids=(stand_in(2, 2), stand_in(2, keys)),
        query_seq_lengths=stand_in(2),
        key_value_seq_lengths=stand_in(2),
        query_offset=stand_in(2),
        is_causal=True,
        **backend.options(),
    )
    blocks = np.broadcast_to(np.eye(32).repeat(16, 0)[:, None], (2, keys, 1, 32))

    def visited(program, batch, **changes):
        cases = [Forward(x._replace(value=jnp.bfloat16(blocks), **changes)) for (x,) in batch]
        return np.asarray(program(cases)[0].out > 0).all((1, 2))

    assert len({id(program) for program, _ in timed}) == 2
    seen = set()
    for program, batch in timed[:8]:
        lengths = np.asarray(batch[0][0].key_lengths)
        seen.add(tuple(lengths))
        np.testing.assert_array_equal(
            visited(program, batch), 16 * np.arange(32) < lengths[:, None]
        )
    assert seen == {(512, 512), (256, 256), (64, 64), (512, 32)}
    # The proof can fail: under a mask of zeros it finds nothing.
    assert not visited(*timed[0], mask=jnp.zeros((2, 1, 2, keys), bool)).any()


def test_made_up_data_is_random_and_hides_nothing(on_cpu):
    call = shapes(40, 40, B=2) | {"bias": stand_in(4, 40, 40, dtype=np.float32)}
    call |= {"scale": stand_in(dtype=np.float32), "sinks": stand_in(4, dtype=np.float32)}
    call |= {"dropout_rate": 0.1, "dropout_key": jax.eval_shape(jax.random.key, 0)}
    call |= {"query_seq_lengths": stand_in(2), "key_value_seq_lengths": stand_in(2)}
    made = samples.make_samples(*check_call(**call, local_window_size=(stand_in(), stand_in())))
    for x in (made[0].query, made[0].key, made[0].value, made[0].bias):
        assert 0.9 < np.float32(x).std() < 1.1
    assert not np.array_equal(made[0].key, made[0].value)
    assert made[0].band.tolist() == [[-80, 80]] and made[0].scale == 0.125
    for name in ("query_lengths", "key_lengths"):
        assert [getattr(x, name).tolist() for x in made] == [[40, 40], [20, 20], [5, 5], [40, 3]]


def test_arrays_are_used_as_they_are(on_cpu):
    call = inputs(1, 64) | {"key_value_seq_lengths": np.int32([9, 50]), "is_causal": True}
    call |= {"mask": np.arange(64) % 2 == 0, "query_offset": stand_in(2)}
    (sample,) = samples.make_samples(*check_call(**call))
    np.testing.assert_array_equal(np.float32(sample.key), np.float32(call["key"]))
    np.testing.assert_array_equal(sample.mask.ravel(), call["mask"])
    assert (sample.key_lengths.tolist(), sample.query_offset.tolist()) == ([9, 50], [8, 49])


@on_kernels
def test_later_calls_run_the_winners_of_both_passes(backend, few_plans, monkeypatch):
    call = inputs(40, B=1, N=2, K=1, H=32) | backend.options()
    job = job_of(device.current_target(), **call)
    default, other_forward, other_backward = plans_of(job)
    ran, run = [], KernelPlanner.run
    monkeypatch.setattr(KernelPlanner, "run", lambda *x: ran.append(x[2].tiling) or run(*x))
    jax_sdpa.attention(**call)
    assert ran[-1] == default.forward

    make_the_last_plan_fastest(monkeypatch)
    config = jax_sdpa.autotune(**call)
    assert config == other_forward.forward.as_config(job)
    for asked in (job.problem.config, config):
        chosen = chosen_plan(job_of(job.target, **call | {"config": asked}))
        assert chosen.forward == other_forward.forward
        assert chosen.backward == other_backward.backward
    assert jax_sdpa.explain(**call).details["why"] == "autotune chose it"
    ran.clear()
    jax_sdpa.attention(**call)
    assert ran == [other_forward.forward]


@on_kernels
def test_a_selection_is_tuned_on_random_lists(backend, few_plans, monkeypatch):
    make_the_last_plan_fastest(monkeypatch)
    selection = jax_sdpa.Selection(stand_in(1, 2, 1, 3), 16)
    call = shapes(2, 200, B=1, N=16, K=1, H=32) | backend.options() | {"selection": selection}
    jax_sdpa.autotune(**call, return_weights="selection")
    assert jax_sdpa.explain(**call).details["why"] == "autotune chose it"


@on_kernels
@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(backend, few_plans, monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    jax_sdpa.autotune(**shapes(1, 200, B=1, N=2, K=1, H=32), **backend.options())
    shown = capsys.readouterr().err
    assert "Tuning the forward pass, 2 plans: 100%" in shown if terminal else shown == ""


@pytest.mark.backends("gpu")
@pytest.mark.parametrize(("T", "S"), [(1, 2048), (300, 300)])
def test_every_candidate_passes_its_check(backend, T, S, recwarn):
    call = inputs(T, S) | {"is_causal": True, "query_offset": S - T}
    config = jax_sdpa.autotune(**call, **backend.options())
    assert not [x for x in recwarn if "passes over" in str(x.message)]
    check(backend, **call, config=config)


@on_kernels
def test_a_wrong_plan_never_wins(backend, few_plans, monkeypatch):
    call = shapes(1, 200, B=1, N=2, K=1, H=32) | backend.options()
    job = job_of(device.current_target(), **call)
    default, other = (x.forward for x in plans_of(job)[:2])
    wrong, run = {other}, KernelPlanner.run

    def losing_a_block(planner, task, plan, choose):
        lengths = jnp.int32([184 if plan.tiling in wrong else 200])
        task = dataclasses.replace(
            task, arrays=Forward(task.operands._replace(key_lengths=lengths))
        )
        shorter = dataclasses.replace(
            plan, job=storage.job_for(dataclasses.replace(task, card=job.target))
        )
        return run(planner, task, shorter, choose)

    monkeypatch.setattr(KernelPlanner, "run", losing_a_block)
    make_the_last_plan_fastest(monkeypatch)
    with pytest.warns(RuntimeWarning, match="passes over .* differs from the XLA path"):
        assert jax_sdpa.autotune(**call) == default.as_config(job)
    wrong.add(default)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=r"no plan .* agrees"):
        jax_sdpa.autotune(**call)


@on_kernels
def test_it_runs_while_a_function_is_traced(backend, few_plans, table):
    def layer(arrays):
        config = jax_sdpa.autotune(**arrays, **backend.options())
        return backend.attention(**arrays, config=config)

    jax.eval_shape(layer, shapes(1, 200, B=1, N=2, K=1, H=32))
    assert len(json.loads(table.read_text())["winners"]) == 2


def test_the_race_finds_the_fastest_and_drops_the_hopeless(monkeypatch):
    asked = []
    monkeypatch.setattr(
        tuner, "seconds", lambda program, size: asked.append(program) or program * size
    )
    times = tuner._race({"slow": 9.0, "fast": 1.0, "close": 1.2}, [1.0, 4.0], lambda: None)
    assert times == pytest.approx({"fast": 2.0, "close": 2.4})
    assert asked.count(9.0) < asked.count(1.0) == 2 * tuner.ROUNDS


def test_on_the_xla_path_there_is_nothing_to_tune(on_cpu, table):
    config = Config(deterministic=True)
    with pytest.warns(RuntimeWarning, match="nothing to tune: the kernels need an NVIDIA GPU") as w:
        assert jax_sdpa.autotune(**shapes(4, 4), config=config) is config
    assert w[0].filename == __file__ and not table.exists()
    with pytest.raises(ValueError, match='implementation="cuda"'):
        jax_sdpa.autotune(**shapes(4, 4), implementation="cuda")


def test_sharded_arrays_are_refused():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    call = jax.device_put(inputs(4), jax.NamedSharding(mesh, jax.P("x")))
    with pytest.raises(ValueError, match="query lies on 2 devices: pass one shard"):
        samples.make_samples(*check_call(**call))


def planned(job):
    return chosen_plan(job).forward


def store_another(job):
    other = plans_of(job)[1].forward
    autotune_cache.store([job], {"forward": other})
    return other


def test_a_winner_serves_its_class_alone():
    job = job_of(**shapes(1024, 1024, B=16))
    winner = store_another(job)
    assert planned(job) == planned(job_of(**shapes(1000, 1000, B=15))) == winner
    for other in (
        job_of(**shapes(2048, 2048, B=16)),
        job_of(**shapes(1024, 1024, B=16), is_causal=True),
        job_of(**shapes(1024, 1024, B=16), key_value_seq_lengths=stand_in(16)),
        job_of(**shapes(1024, 1024, B=16, dtype=np.float16)),
        job_of(**shapes(1024, 1024, B=16), config=Config(deterministic=True)),
        job_of(dataclasses.replace(device.H100, name="NVIDIA H200"), **shapes(1024, 1024, B=16)),
    ):
        assert planned(other) == plans_of(other)[0].forward


def test_a_winner_that_is_no_candidate_is_passed_over():
    job = job_of(**shapes(1, 4096))
    default = planned(job)
    autotune_cache.store([job], {"forward": dataclasses.replace(default, stages=99)})
    assert planned(job) == default


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{"version": 1, "winn', "cannot be read"),
        (b"\xff\x00\xfe", "cannot be read"),
        (b"[]", "not a table"),
        (b'{"version": 1, "winners": {"a": 3}}', "not a table"),
        (b'{"version": 4, "winners": {}}', "has version 4"),
    ],
)
def test_an_unusable_table_is_passed_over_and_kept(table, content, reason):
    table.write_bytes(content)
    job = job_of(**shapes(1, 4096))
    with pytest.warns(RuntimeWarning, match=f"passing over .*autotune.json: .*{reason}"):
        assert planned(job) == plans_of(job)[0].forward
    with pytest.warns(RuntimeWarning, match=f"cannot store .*{reason}"):
        winner = store_another(job)
    assert planned(job) == winner
    assert table.read_bytes() == content


def test_a_table_that_others_may_write_to_is_passed_over(table):
    job = job_of(**shapes(1, 4096))
    store_another(job)
    table.chmod(0o666)
    with pytest.warns(RuntimeWarning, match="all users may write to"):
        assert planned(job) == plans_of(job)[0].forward


def test_a_failed_write_leaves_the_table_whole(table, monkeypatch):
    store_another(job_of(**shapes(1, 4096)))
    before, write = table.read_bytes(), pathlib.Path.write_bytes

    def disk_fills_up(path, content):
        write(path, content[: len(content) // 2])
        raise OSError("No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", disk_fills_up)
    with pytest.warns(RuntimeWarning, match="No space left"):
        store_another(job_of(**shapes(1, 8192)))
    assert table.read_bytes() == before
    assert sorted(x.name for x in table.parent.iterdir()) == ["autotune.json", "autotune.lock"]


def test_tuners_side_by_side_keep_each_others_winners(table):
    jobs = [job_of(**shapes(1, 1024 << doublings)) for doublings in range(12)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        stored = list(pool.map(store_another, jobs))
    content = json.loads(table.read_text())
    assert (content["version"], len(content["winners"])) == (3, 12)
    assert [planned(job) for job in jobs] == stored


def sharded_text():
    """What is lowered for an Auto mesh, which is what keys JAX's compilation cache."""
    mesh = support.make_mesh("A", data=2)
    attention = functools.partial(jax_sdpa.attention, implementation="cuda")
    function = jax.jit(attention, in_shardings=jax.NamedSharding(mesh, jax.P("data")))
    traced = function.trace(*shapes(1024, 1024, B=16).values())
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_only_a_winner_that_a_shard_could_use_changes_the_program(monkeypatch):
    monkeypatch.setattr(device, "current_target", lambda: device.H100)
    before = sharded_text()
    for unrelated in ({"S": 2048}, {"B": 32}, {"N": 6}, {"H": 128}):
        store_another(job_of(**shapes(**{"T": 1024, "S": 1024, "B": 8} | unrelated)))
    jax.clear_caches()
    assert sharded_text() == before
    store_another(job_of(**shapes(1024, 1024, B=8)))
    jax.clear_caches()
    assert sharded_text() != before


@on_kernels
def test_the_processes_of_a_job_neither_read_nor_write_their_tables(backend, table, monkeypatch):
    call = shapes(1024, 1024, B=16) | backend.options()
    job = job_of(device.current_target(), **call)
    empty = autotune_cache.digest(task_of(job))
    store_another(job)
    stored = table.read_bytes()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert (planned(job), autotune_cache.digest(task_of(job))) == (plans_of(job)[0].forward, empty)
    with pytest.warns(RuntimeWarning, match="Tune in a single process") as caught:
        assert jax_sdpa.autotune(**call) == call["config"]
    assert caught[0].filename == __file__ and table.read_bytes() == stored


@pytest.mark.backends("gpu", "emulated-sm90")
def test_eight_bit_calls_are_tuned_apart_from_others(backend, few_plans, table):
    call = shapes(100, 200, B=1)
    narrow = {name: x.update(dtype=jnp.float8_e4m3fn) for name, x in call.items()}
    jax_sdpa.autotune(**narrow, **backend.options())
    assert all("float8_e4m3fn" in name for name in json.loads(table.read_text())["winners"])
    assert "autotune" in jax_sdpa.explain(**narrow, **backend.options()).details["why"]
    assert "autotune" not in jax_sdpa.explain(**call, **backend.options()).details["why"]
