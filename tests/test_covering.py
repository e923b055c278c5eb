"""The tables that choose what `make test` runs."""

import pathlib

import pytest

from tests import covering


@pytest.mark.parametrize(
    "table", ["ONE_CASE", "NOT_EMULATED", "LONG", "COSTLY", "THINNED", "SAMPLED", "KEPT"]
)
def test_every_entry_names_something_that_exists(table):
    for entry in getattr(covering, table):
        file, _, test = entry.partition("[")[0].partition("::")
        path = pathlib.Path(__file__).parent / file
        assert path.exists(), entry
        assert not test or f"def {test}(" in path.read_text(encoding="utf-8"), entry
