"""Bandwidth and latency against message size, as SVG with logarithmic axes."""

import math
from typing import Iterator, Mapping

from .session import Result
from .table import BANDWIDTH_CURVE, LATENCY_CURVE, SIZES, Row, size_text

_WIDTH, _HEIGHT = 440, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 55, 410, 60, 285
_COLOURS = "#0072b2", "#d55e00"


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _panel(title: str, results: list[Result]) -> Iterator[str]:
    series = {"uroce": [result.ours for result in results],
              results[0].row.against: [result.peer for result in results]}
    decades = [math.log10(value) for values in series.values() for value in values if value]
    low, high = math.floor(min(decades, default=0)), math.floor(max(decades, default=0)) + 1
    columns = [_LEFT + (_RIGHT - _LEFT) * math.log(size / SIZES[0], SIZES[-1] / SIZES[0])
               for size in SIZES]

    def height(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (math.log10(value) - low) / (high - low)

    yield _text(_LEFT, 22, title, "start")
    for tick in [step * 10.0 ** decade for decade in range(low, high) for step in (1, 2, 5)] \
            + [10.0 ** high]:
        yield f'<path d="M{_LEFT} {height(tick):.1f}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, height(tick) + 4, f"{tick:g}", "end")
    for x, size in zip(columns, SIZES):
        yield _text(x, _BOTTOM + 20, size_text(size))
    for index, ((name, values), colour) in enumerate(zip(series.items(), _COLOURS)):
        points = [(x, height(value)) for x, value in zip(columns, values) if value]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)
        yield _text(_LEFT + 80 * index, 44, f"&#9679; {name}", "start", colour)


def plot(results: Mapping[Row, Result]) -> str:
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH}" height="{_HEIGHT}" '
             'font-family="sans-serif" font-size="13">',
             '<rect width="100%" height="100%" fill="white"/>']
    for index, (title, rows) in enumerate([("WRITE bandwidth, Gb/s", BANDWIDTH_CURVE),
                                           ("SEND latency, one way, &#181;s", LATENCY_CURVE)]):
        lines += [f'<g transform="translate({index * _WIDTH})">',
                  *_panel(title, [results[row] for row in rows]), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
