"""Chooses a task's entry of the registry, and its plan.

A pass takes the first entry that fits, but an entry may defer to a later one that is faster. The
XLA path comes after even those that defer.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_sdpa.core.entry import BadConfig, Choice, Entry, Unsupported
from jax_sdpa.core.features import features_of
from jax_sdpa.core.passes import Directed, Forward
from jax_sdpa.core.task import Task
from jax_sdpa.cuda.kernels.planner import KernelPlan
from jax_sdpa.cuda.runtime import compiler, device
from jax_sdpa.dispatch import autotune_cache, registry

# The platforms that run the entries for cards. Read at each lowering.
KERNEL_PLATFORMS = {"cuda"}

_TUNING_FIELDS = ("num_splits", "pack_gqa", "block_q", "block_kv")


class _Offer(NamedTuple):
    entry: Entry
    plans: Sequence[Any]
    defers: str | None


def choose(task: Task, failed: Mapping[str, str] | None = None) -> Choice:
    """The plan that `autotune` has stored for such a task, or else the default."""
    choices = candidates(task, failed)
    if isinstance(plan := choices[0].plan, KernelPlan):
        stored = autotune_cache.winner(plan.job, task.pass_name, [x.plan.tiling for x in choices])
        if stored is not None:
            return dataclasses.replace(choices[stored], reason="autotune chose it")
    return choices[0]


def candidates(task: Task, failed: Mapping[str, str] | None = None) -> list[Choice]:
    """The ways to run the task that agree with its Config, the default first.

    `failed` names entries to pass over, with the reasons.

    Raises:
      ValueError: Nothing runs the task as it asks.
    """
    refusals, features = dict(failed or {}), features_of(task)
    entries = [x for x in registry.ENTRIES if x.pass_name == task.pass_name]
    entries = [x for x in entries if x.needs is None or x.needs in features]
    try:
        task = with_card(task)
    except Unsupported as unsupported:
        return [_on_xla(task, entries, features, str(unsupported), {})]

    def offers(among: list[Entry]) -> list[_Offer]:
        return _offers(task, [x for x in among if x.name not in refusals], features, refusals)

    for_cards, family = [x for x in entries if x.cards], task.problem.config.kernel
    asked = [x for x in for_cards if family in x.families]
    is_forward = isinstance(task.arrays, Forward)
    found = offers(asked)
    is_asked = bool(found) and (not is_forward or _suits_family(task, asked, features))
    if family and not is_forward and not _hands_over(family):
        for_cards = asked
    elif not is_asked:
        found = offers(for_cards)
    if not found:
        lack = f"the {family} family lacks this pass" if family else "no kernel has this pass"
        reason = refusals[_nearest(task, for_cards).name] if for_cards else lack
        return [_on_xla(task, entries, features, reason, refusals)]
    if family and is_forward and not is_asked:
        _check_family(task, family, for_cards, refusals)
    choices = _ranked(found, "Config.kernel asks for it" if is_asked else None, refusals)
    is_tuned = is_forward and isinstance(choices[0].plan, KernelPlan)
    return _as_configured(task, choices) if is_tuned else choices


def keeps_weights(task: Task) -> bool:
    """Whether a forward pass's entry finds a selection's weights. Dropout would be in them."""
    plain = dataclasses.replace(
        task, problem=dataclasses.replace(task.problem, keeps_weights=False)
    )
    return not task.problem.dropout_rate and "keeps_weights" in choose(plain).entry.features


def with_card(task: Task) -> Task:
    """The task with the card to plan for. Raises Unsupported if it is to run on none."""
    platform = task.placement.platform
    if task.problem.implementation == "xla":
        raise Unsupported('implementation="xla" was asked for')
    if platform not in KERNEL_PLATFORMS:
        where = platform or "another kind of device"
        raise Unsupported(f"the kernels need an NVIDIA GPU, and this call runs on {where}")
    if task.sizes.is_empty:
        raise Unsupported("an axis is empty")
    try:
        card = task.card or device.target_named(task.problem.config.target)
        if device.has_gpu() and card.capability >= (8, 0):
            compiler.check_available(card)
    except device.Unavailable as error:
        raise Unsupported(str(error)) from error
    return dataclasses.replace(task, card=card)


def wants_kernels(task: Task) -> bool:
    """Whether the XLA path would be a surprise. For the higher derivatives it is the usual way."""
    is_usual = isinstance(task.arrays, Directed)
    is_usual |= task.problem.implementation == "xla"
    return not is_usual and not (
        task.sizes.is_empty and task.placement.platform in KERNEL_PLATFORMS
    )


def _offers(
    task: Task, entries: list[Entry], features: Mapping[str, str], refusals: dict[str, str]
) -> list[_Offer]:
    """Those of the first entry that fits and of the rest of its family. It adds to `refusals`."""
    found: list[_Offer] = []
    for entry in entries:
        if found and not set(entry.families) & set(found[0].entry.families):
            continue
        if reason := _refusal(task, entry, features):
            refusals[entry.name] = reason
            continue
        try:
            plans = entry.planner.plans(task)
        except Unsupported as unsupported:
            refusals[entry.name] = str(unsupported)
        else:
            found.append(_Offer(entry, plans, entry.planner.defers(task, plans[0])))
    return found


def _refusal(task: Task, entry: Entry, features: Mapping[str, str]) -> str | None:
    """What the entry's declarations have against the task."""
    if entry.cards and task.card and not entry.cards.include(task.card.capability):
        major, minor = task.card.capability
        return f"{task.card.name} has compute capability {major}.{minor}, not {entry.cards.words}"
    return next((why for name, why in features.items() if name not in entry.features), None)


def _suits_family(task: Task, asked: list[Entry], features: Mapping[str, str]) -> bool:
    """Whether more speaks for the family than an entry that it shares with others."""
    of_shared = {x.needs for x in asked}
    others = {name: why for name, why in features.items() if name not in of_shared}
    return any(len(x.families) == 1 and not _refusal(task, x, others) for x in asked)


def _hands_over(family: str) -> bool:
    return any(x.hands_over for x in registry.ENTRIES if family in x.families)


def _nearest(task: Task, entries: list[Entry]) -> Entry:
    """The entry whose refusal says most: the most general of those for the card."""

    def closeness(entry: Entry) -> tuple[bool, bool, int]:
        is_for_card = bool(entry.cards and task.card and entry.cards.include(task.card.capability))
        return is_for_card, entry.needs is not None, len(entry.features)

    return max(entries, key=closeness)


def _check_family(task: Task, family: str, entries: list[Entry], refusals: dict[str, str]) -> None:
    """Raises BadConfig, unless only the precise gradients keep the family from the call."""
    if task.problem.is_precise:
        candidates(task.configured(precise_gradients=False))
        return
    own = [x for x in entries if x.families == (family,)]
    reason = refusals[_nearest(task, own).name] if own else "it has no forward pass"
    raise BadConfig(f'Config(kernel="{family}") cannot be honoured: {reason}')


def _ranked(offers: list[_Offer], reason: str | None, refusals: dict[str, str]) -> list[Choice]:
    """The plans of the entry that runs, then of those that defer to it or would do as well."""
    place = next((i for i, x in enumerate(offers) if not x.defers), 0)
    best = offers[place]
    refusals |= {x.entry.name: x.defers for x in offers if x.defers and x is not best}
    reason = (offers[0].defers if place else reason) or "it is the first entry that fits"
    rivals = offers[:place] + [x for x in offers[place + 1 :] if not x.defers]
    # One that takes the arrays in another form, and so gives other results, is no rival.
    job = getattr(best.plans[0], "job", None)
    rivals = [x for x in rivals if getattr(x.plans[0], "job", None) == job]
    return [Choice(x.entry, plan, reason, refusals) for x in (best, *rivals) for plan in x.plans]


def _as_configured(task: Task, choices: list[Choice]) -> list[Choice]:
    """Those whose forward tilings agree with the Config."""
    left = choices
    for field in _TUNING_FIELDS:
        asked = getattr(task.problem.config, field)
        if asked is None or (field == "pack_gqa" and task.sizes.group == 1):
            continue
        offered = [getattr(x.plan.tiling.as_config(x.plan.job), field) for x in left]
        if asked not in offered:
            values = sorted(set(offered) - {None})
            raise BadConfig(
                f"Config.{field}={asked} cannot be honoured: the kernels that fit this call, the "
                f"card and the Config's other fields have {field} in {values}"
            )
        left = [x for x, value in zip(left, offered, strict=True) if value == asked]
    if left[0].entry is choices[0].entry:
        return left
    return [dataclasses.replace(x, reason="only this kernel honours the Config") for x in left]


def _on_xla(
    task: Task,
    entries: list[Entry],
    features: Mapping[str, str],
    reason: str,
    refusals: dict[str, str],
) -> Choice:
    """`reason` is why no entry for a card runs the task."""
    if task.problem.implementation == "cuda" and wants_kernels(task):
        raise ValueError(f'jax_sdpa cannot honour implementation="cuda": {reason}')
    entry = next((x for x in entries if not x.cards), None)
    if entry is None:  # a costly gradient, whose whole backward pass must then go elsewhere
        raise Unsupported(reason)
    lacking = [why for name, why in features.items() if name not in entry.features]
    if lacking and not task.sizes.is_empty:
        raise ValueError(
            f"jax_sdpa cannot honour this call on the XLA path, since {lacking[0]}, and no kernel "
            f"runs it: {reason}"
        )
    return Choice(entry, entry.planner.plans(task)[0], reason, refusals)
