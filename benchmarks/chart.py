"""Draws each workload's speed-up over its fastest peer as an SVG bar chart."""

import html
import math

from benchmarks import tables

_LABELS, _PANEL, _LINE, _TOP = 160, 320, 18, 72
_PASSES = {"fwd": "Forward", "train": "Forward and backward"}
_FASTER, _SLOWER, _INK = "#1b7f5c", "#c2532b", "#24292f"
# Bars grow from 1 on a log scale, so that twice as fast and twice as slow are equally long.
_PIXELS_PER_DOUBLING, _ORIGIN, _ROOM_FOR_TEXT = 110, 120, 42


def _text(x: float, y: float, content: str, anchor: str = "start", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{weight}>'
        f"{html.escape(content)}</text>"
    )


def _bar(origin: float, y: float, ratio: float) -> str:
    length = _PIXELS_PER_DOUBLING * math.log2(ratio)
    length = min(max(length, _ROOM_FOR_TEXT - _ORIGIN), _PANEL - _ORIGIN - _ROOM_FOR_TEXT)
    bar = (
        f'<rect x="{origin + min(length, 0):.1f}" y="{y - 11}" width="{abs(length):.1f}" '
        f'height="13" fill="{_FASTER if ratio >= 1 else _SLOWER}"/>'
    )
    if ratio >= 1:
        return bar + _text(origin + length + 4, y, f"{ratio:.2f}")
    return bar + _text(origin + length - 4, y, f"{ratio:.2f}", "end")


def svg(run: tables.Run) -> str:
    """The chart of a run's first column."""
    ours = tables.titles(run)[0]
    origins = {name: _LABELS + index * _PANEL + _ORIGIN for index, name in enumerate(_PASSES)}
    shapes = [_text(12, 22, f"Speed-up over the fastest peer, {run['device']}", bold=True)]
    shapes += [_text(origins[name], 48, title, "middle", True) for name, title in _PASSES.items()]
    lines: dict[str, int] = {}
    y, group = _TOP - _LINE, None
    for row in run["rows"]:
        workload = row["workload"]
        if workload["name"] not in lines:
            y += _LINE + (_LINE // 2 if group not in (None, workload["group"]) else 0)
            lines[workload["name"]], group = y, workload["group"]
            shapes.append(_text(_LABELS, y, workload["name"], "end"))
        origin, line = origins[row["pass"]], lines[workload["name"]]
        if ratio := tables.speedup(row, ours):
            shapes.append(_bar(origin, line, ratio))
        else:
            why = "no peer" if ours in tables.times(row) else "no time"
            shapes.append(_text(origin + 4, line, why))
    shapes += [f'<path d="M{x} {_TOP - 16}V{y + 6}" stroke="{_INK}"/>' for x in origins.values()]
    width, height = _LABELS + len(_PASSES) * _PANEL, y + _LINE
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            f'width="{width}" font-family="sans-serif" font-size="12" fill="{_INK}">',
            f'<rect width="{width}" height="{height}" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
