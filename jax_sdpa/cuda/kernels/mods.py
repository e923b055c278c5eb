"""What a kernel is told of the call's `score_mod` and `mask_mod` (common/mods.h)."""

from collections.abc import Sequence

from jax_sdpa import trace
from jax_sdpa.core import captures
from jax_sdpa.core.problem import Problem


def constants(problem: Problem, with_score: bool, with_mask: bool) -> dict[str, bool | int]:
    score, mask = problem.score_mod if with_score else None, problem.mask_mod if with_mask else None
    cost = score and trace.cost(score)
    return {
        "kScoreModHasSlope": bool(cost and cost.has_slope),
        "kScoreModMayBeFlat": bool(cost and cost.flatness_uses),
        "kScoreModFlatnessUsesHead": bool(cost and "h" in cost.flatness_uses),
        "kMaskModUsesHead": bool(mask and "h" in mask.uses),
        "kMaskModUnrolling": _unrolling(mask) if mask else 1,
        "kCaptureCell": captures.CELL,
    }


def _unrolling(mask: trace.Mod) -> int:
    """For how many columns a mask is written out. Long ones would take long to compile, and the
    loads of all columns at once would take too many registers."""
    return 2 if trace.cost(mask).operations > 24 else 16 if trace.bounded_captures(mask) else 64


def source(problem: Problem) -> str:
    score = problem.score_mod
    return stored_source(problem) + (trace.cuda_score_logit(score) if score else "")


def stored_source(problem: Problem) -> str:
    """The functions, and where their captures are.

    The autotune cache knows a mod by the hash of this text, so the text must never change.
    """
    if not problem.score_mod and not problem.mask_mod:
        return ""
    of_score, of_mask = captures.places(problem)
    return (
        trace.cuda_source(problem.score_mod, problem.mask_mod)
        + "namespace sdpa {\n"
        + _table("ScoreCaptures", of_score)
        + _table("MaskCaptures", of_mask)
        + "}\n"
    )


def _table(name: str, places: Sequence[captures.Place]) -> str:
    columns = {
        "start": [x.start for x in places],
        "size": [x.capture.size for x in places],
        "first_cell": [x.first_cell or 0 for x in places],
    }
    functions = (
        f"  static DEVICE int {column}(int n) {{ return "
        + "".join(f"n == {n} ? {x} : " for n, x in enumerate(values))
        + "0; }\n"
        for column, values in columns.items()
    )
    return f"struct {name} {{\n{''.join(functions)}}};\n"
