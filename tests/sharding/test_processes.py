"""What takes more than one process: stored programs, several hosts, and XLA's GPU compiler."""

import importlib.util
import os
import socket

import pytest

from tests.sharding.support import finish, start_python

PROGRAMS = ("-m", "tests.sharding.programs")


@pytest.mark.emulator
def test_a_fresh_process_hits_the_compilation_cache_and_runs_an_export(tmp_path):
    def hits_and_misses():
        return finish(start_python(*PROGRAMS, "stored", tmp_path, JAX_NUM_CPU_DEVICES="4"))[
            0
        ].split()

    assert hits_and_misses() == ["0", "1"]
    assert hits_and_misses() == ["1", "0"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", "AE")
def test_four_processes_with_nccl_on_one_card(kind):
    """NCCL takes them for four hosts, and so connects them by sockets."""
    variables = {f"NCCL_{x}_DISABLE": "1" for x in ("P2P", "SHM", "IB")}
    variables |= {"NCCL_NVLS_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cuda,cpu"}
    port = free_port()
    processes = [
        start_python(
            *PROGRAMS, "with_nccl", port, index, kind, NCCL_HOSTID=f"host{index}", **variables
        )
        for index in range(4)
    ]
    assert [printed.splitlines()[-1] for printed in finish(*processes)] == ["4 4"] * 4


def test_two_processes():
    port = free_port()
    processes = [
        start_python(*PROGRAMS, "distributed", port, index, JAX_NUM_CPU_DEVICES="2")
        for index in range(2)
    ]
    assert [printed.splitlines()[-1] for printed in finish(*processes)] == ["2 4", "2 4"]


def test_compiling_for_eight_h100s():
    plugin = os.environ.get("JAX_SDPA_TEST_CUDA_PLUGIN")
    if not plugin and not importlib.util.find_spec("jax_plugins"):
        pytest.skip("needs JAX's CUDA plugin: .ci/run shows how to set JAX_SDPA_TEST_CUDA_PLUGIN")
    cases = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/sharding/h100_cases.py")
    (printed,) = finish(start_python(*cases, path=[plugin] if plugin else []))
    assert "skipped" not in printed.splitlines()[-1]
