"""The `backend` fixture, and what becomes of GPU tests on a machine with no GPU."""

import contextlib
import gc
import importlib.metadata
import os
import shutil

# Several test processes share one card and a few cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# In the processes that this one starts, glibc keeps freed arrays and does not page them in again.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 << 20))
if not shutil.which("nvidia-smi"):
    # On a CPU the tests' time goes on compiling. Their subprocesses inherit this.
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        # Its older emitters, which later versions lack, compile twice as fast.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

import jax
import pytest

from jax_sdpa.cuda.runtime import device
from jax_sdpa.dispatch import choice
from tests import covering
from tests.harness import Backend

jax.config.update("jax_num_cpu_devices", 8)

NO_GPU = "needs an NVIDIA GPU"
# The files that have calls for cuDNN. It refuses the others in them, which are skipped.
ON_CUDNN = ("dense", "extremes", "masks", "residual", "transformations")


def pytest_addoption(parser):
    parser.addoption(
        "--examples",
        type=int,
        metavar="N",
        help="run each property test on N fresh random examples, not on its few seeded ones",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "backends(*names): only these back ends, by id or as xla, gpu or emulated"
    )


@pytest.fixture(
    params=[
        "xla",
        pytest.param("sm90", marks=pytest.mark.gpu),
        pytest.param("sm80", marks=pytest.mark.gpu),
        pytest.param("cudnn", marks=pytest.mark.gpu),
        pytest.param("emulated-sm90", marks=pytest.mark.emulator),
        pytest.param("emulated-sm80", marks=pytest.mark.emulator),
    ]
)
def backend(request):
    chosen = Backend(request.param)
    with contextlib.ExitStack() as stack:
        platform = "cuda" if chosen.kind == "gpu" else "cpu"
        stack.enter_context(jax.default_device(jax.devices(platform)[0]))
        if chosen.family == "sm90" and device.current_target().capability != (9, 0):
            pytest.skip(f"{NO_GPU} of the Hopper generation")
        if chosen.kind == "emulated":
            from tests import emulator

            stack.enter_context(emulator.activate(chosen.family))
        yield chosen


@pytest.fixture
def derivatives_on_kernels(monkeypatch):
    """Makes implementation="cuda" refuse the XLA path for tangents and Hessian-vector products."""
    usual = choice.wants_kernels

    def wants_kernels(task):
        is_asked = task.problem.implementation == "cuda"
        return usual(task) or (is_asked and task.pass_name in ("tangent", "hessian"))

    monkeypatch.setattr(choice, "wants_kernels", wants_kernels)


@pytest.fixture
def on_cpu():
    """For tests whose subject is not a back end: the same arithmetic on every machine."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def property_settings(request):
    """Gives Hypothesis's settings: that many seeded examples, or what --examples asks for."""
    import hypothesis

    asked = request.config.getoption("--examples")

    def settings(examples):
        return hypothesis.settings(
            max_examples=asked or examples,
            derandomize=not asked,
            database=None,
            deadline=None,
            print_blob=True,
            # Each step of shrinking compiles a program.
            phases=list(hypothesis.Phase) if asked else [hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )

    return settings


def _is_wanted(item):
    name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if not isinstance(name, str):
        return True
    if name == "cudnn" and item.path.stem.removeprefix("test_") not in ON_CUDNN:
        return False
    return all({name, Backend(name).kind} & set(x.args) for x in item.iter_markers("backends"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)
    for item in list(covering.slow_tests(items)):
        item.add_marker("slow")
    for item in list(covering.exhaustive_tests(items)):
        item.add_marker("exhaustive")
    for item in items:
        if item.get_closest_marker("gpu"):
            continue
        # `quick` is about JAX's versions and `memcheck` about the card: neither is emulated.
        unwanted = ("memcheck", "quick") if item.get_closest_marker("emulator") else ("memcheck",)
        item.own_markers[:] = [x for x in item.own_markers if x.name not in unwanted]


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk those of every module.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not device.has_gpu():
        pytest.skip(NO_GPU)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ValueError as error:
        is_cudnn = hasattr(item, "callspec") and item.callspec.params.get("backend") == "cudnn"
        if is_cudnn and 'Config(kernel="cudnn") cannot be honoured' in str(error):
            pytest.skip(str(error))
        raise


def pytest_terminal_summary(terminalreporter):
    def count(outcome):
        reports = terminalreporter.stats.get(outcome, [])
        return sum("gpu" in getattr(report, "keywords", ()) for report in reports)

    terminalreporter.write_line(
        f"GPU tests: {count('passed')} passed, {count('failed')} failed, {count('skipped')} skipped"
    )
