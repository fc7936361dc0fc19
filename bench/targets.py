"""Judges samples against the speed targets, prints a Markdown table, and plots the ratios.

Usage: targets.py PLOT.svg, with lines of `METRIC TYPE SIZE STACK VALUE` on stdin. For a metric of
starting up, SIZE is the round. A row whose samples are missing is left out.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from plot import Mark, plot

Series = list[float]
Samples = dict[tuple[str, str, str], dict[int, Series]]


@dataclass
class Row:
    """Each series has one figure for each round, or for each batch of instructions."""

    title: str
    ours: Series
    target: str
    limit: float
    bare: Series | None = None
    native: Series | None = None
    # Whether `limit` is for the difference from bare, and not for the figure itself.
    is_surplus: bool = False

    def is_met(self) -> bool:
        allowed = self.limit + (
            median(self.bare) if self.bare and self.is_surplus else 0
        )
        return median(self.ours) <= allowed

    def comparison(self) -> str:
        if not self.bare:
            return ""
        ours, bare = median(self.ours), median(self.bare)
        return f"{ours - bare:+.0f}" if self.is_surplus else f"{ours / bare:.2f}x"


def read(lines: Iterable[str]) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for line in lines:
        metric, kind, size, stack, value = line.split()
        samples[metric, kind, stack][int(size)].append(float(value))
    return samples


def rows(samples: Samples) -> Iterator[Row]:
    def rounds(metric: str, kind: str, stack: str = "authkey") -> Series:
        return [median(values) for values in samples[metric, kind, stack].values()]

    for size, name in (8, "8 B"), (1 << 20, "1 MiB"):
        ours, native = (
            samples["instructions", "rdm", stack][size]
            for stack in ("authkey", "native")
        )
        for base, note in ("bare", ""), ("threaded", ", both with threads"):
            if bare := samples["instructions", "rdm", base][size]:
                title = f"Instructions per message, {name}{note}"
                yield Row(
                    title,
                    ours,
                    "1.01x",
                    1.01 * median(bare),
                    bare,
                    None if note else native,
                )

    for title, metric, kind, factor, slack in (
        ("First RDM message to a new peer, ms", "first", "rdm", 1.25, 0),
        ("MSG connect, ms", "connect", "msg", 2, 1),
        ("MPI start and all-to-all, s", "mpi", "rdm", 1.15, 0),
    ):
        bare, native = (rounds(metric, kind, stack) for stack in ("bare", "native"))
        target = f"{factor}x" + (f" + {slack} ms" if slack else "")
        yield Row(
            title,
            rounds(metric, kind),
            target,
            factor * median(bare) + slack,
            bare,
            native,
        )

    yield Row("TLS handshakes in that job", rounds("handshakes", "rdm"), "2", 2)
    for title, metric, most in (
        ("Memory of a process, KiB", "memory", 4096),
        ("Memory for a connection, caller, bytes", "memory_each_caller", 1024),
        ("Memory for a connection, listener, bytes", "memory_each_listener", 1024),
    ):
        bare = rounds(metric, "msg", "bare")
        yield Row(title, rounds(metric, "msg"), f"+{most}", most, bare, is_surplus=True)
    # The clocks can't be read at the same instant, so anything under a microsecond is none.
    yield Row("Idle CPU of a process, µs a second", rounds("idle", "msg"), "0", 1)
    yield Row(
        "Idle CPU of `authkey run`, µs a second", rounds("idle_launcher", "msg"), "0", 1
    )

    def growth(stack: str) -> Series:
        pairs = zip(
            rounds("connect_many", "msg", stack), rounds("connect", "msg", stack)
        )
        return [many / few for many, few in pairs]

    yield Row(
        "A connect at 2,000, over one at 200",
        growth("authkey"),
        "1.2",
        1.2,
        growth("bare"),
    )


def cell(series: Series | None) -> str:
    if not series:
        return ""
    decimals = (
        0 if max(series) >= 100 or all(value.is_integer() for value in series) else 2
    )
    middle, low, high = (f"{pick(series):.{decimals}f}" for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def mark(row: Row, bare: float) -> Mark:
    ours = [value / bare for value in row.ours]
    native = median(row.native) / bare if row.native else None
    return Mark(
        row.title, median(ours), (min(ours), max(ours)), row.limit / bare, native
    )


def main(path: Path) -> None:
    table = list(rows(read(sys.stdin)))
    print(
        "| | Bare | authkey | To bare | Target | Native `tcp` |\n|---|--:|--:|--:|---|--:|"
    )
    for row in table:
        verdict = f"{row.target} {'met' if row.is_met() else '**missed**'}"
        cells = row.title, cell(row.bare), cell(row.ours), row.comparison(), verdict
        print("|", " | ".join([*cells, cell(row.native)]), "|")
    ratios = [
        mark(row, median(row.bare)) for row in table if row.bare and "x" in row.target
    ]
    path.write_text(plot(ratios), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
