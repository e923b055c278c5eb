"""Where generated code runs."""

import functools

import pytest

from tests import emulator
from tests.trace import generated


@pytest.fixture(
    params=[
        pytest.param(emulator.run, id="emulated", marks=pytest.mark.emulator),
        pytest.param(generated.on_gpu, id="hardware", marks=pytest.mark.gpu),
    ]
)
def run(request):
    return functools.partial(generated.run, machine=request.param)
