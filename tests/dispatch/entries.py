"""Changes the registry for one test."""

import dataclasses

from jax_sdpa.dispatch import registry


def replace_entry(monkeypatch, name, change):
    assert name in [x.name for x in registry.ENTRIES]
    entries = [change(x) if x.name == name else x for x in registry.ENTRIES]
    monkeypatch.setattr(registry, "ENTRIES", tuple(entries))


def replace_planner(monkeypatch, name, **fields):
    def change(entry):
        return dataclasses.replace(entry, planner=dataclasses.replace(entry.planner, **fields))

    replace_entry(monkeypatch, name, change)
