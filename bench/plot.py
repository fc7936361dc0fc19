"""Draws ratios to the bare stack as SVG, one to a row, on a logarithmic scale."""

from dataclasses import dataclass
from html import escape
from math import ceil, floor, log2

LEFT, WIDTH, TOP, ROW = 330, 440, 40, 28
OURS, NATIVE, TARGET, GRID = "#1f5fa8", "#2e8b57", "#c0392b", "#ccc"


@dataclass
class Mark:
    title: str
    ratio: float
    spread: tuple[float, float]
    target: float
    native: float | None


def line(
    x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 2
) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4" fill="{colour}"/>'


def text(x: float, y: float, words: str, anchor: str, colour: str = "black") -> str:
    place = f'x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def plot(marks: list[Mark]) -> str:
    powers = [
        log2(ratio)
        for mark in marks
        for ratio in (*mark.spread, mark.target, mark.native or 1)
    ]
    least, most = floor(min(powers)), ceil(max(powers))
    bottom = TOP + ROW * len(marks)

    def x(ratio: float) -> float:
        return LEFT + WIDTH * (log2(ratio) - least) / (most - least)

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 16, "● authkey, with its range", "start", OURS),
        text(LEFT + 210, 16, "| target", "start", TARGET),
    ]
    if any(mark.native for mark in marks):
        parts.append(text(LEFT + 300, 16, "● native tcp", "start", NATIVE))
    for tick in (2.0**power for power in range(least, most + 1)):
        label = (
            "bare" if tick == 1 else f"{tick:.0f}x" if tick > 1 else f"1/{1 / tick:.0f}"
        )
        parts.append(line(x(tick), TOP, x(tick), bottom, GRID, 1))
        parts.append(text(x(tick), bottom + 14, label, "middle"))
    for index, mark in enumerate(marks):
        y = TOP + ROW * index + ROW // 2
        parts.append(
            text(LEFT - 10, y, mark.title.rsplit(", ms")[0].removesuffix(", s"), "end")
        )
        parts.append(line(x(mark.target), y - 10, x(mark.target), y + 10, TARGET))
        parts.append(line(x(mark.spread[0]), y, x(mark.spread[1]), y, OURS))
        parts.append(dot(x(mark.ratio), y, OURS))
        if mark.native:
            parts.append(dot(x(mark.native), y, NATIVE))
    size = f'width="{LEFT + WIDTH + 30}" height="{bottom + 34}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])
