"""Prints a line for each case, and the totals of each set."""

from collections.abc import Iterable

from comparison import DATAGRAM, OWN_RDM, Comparison
from trial import NOT_RUN


def heading(methods: list[str]) -> str:
    return columns("case", "bare provider", ["bare", *methods], "")


def line(comparison: Comparison, methods: list[str]) -> str:
    outcomes = [
        comparison.bare,
        *(comparison.methods.get(name, NOT_RUN) for name in methods),
    ]
    cells = [
        each.result + (f" {len(each.parts)}" if each.parts else "") for each in outcomes
    ]
    note = f"exception: {comparison.exception}" if comparison.exception else ""
    if differences := comparison.differences():
        note = f"DIFFERS ({'; '.join(differences)})"
    return columns(comparison.case.name, comparison.provider, cells, note)


def columns(case: str, provider: str, cells: list[str], note: str) -> str:
    return f"{case:<58} {provider:<14} {''.join(f'{cell:<12}' for cell in cells)}{note}".rstrip()


def totals(comparisons: list[Comparison], methods: list[str]) -> str:
    """A Markdown table."""
    names = ["Set", "Cases", "Datagram", "Core's own RDM", "Bare skips", "Bare fails"]
    names += ["Bare times out", "Bare passes", *(f"`{name}` too" for name in methods)]
    rows = [row([*names, "Connections"]), "|---" * (len(names) + 1) + "|"]
    for name in dict.fromkeys(each.case.set for each in comparisons):
        of_set = [each for each in comparisons if each.case.set == name]
        exceptions = [each.exception for each in of_set]
        results = [each.bare.result for each in of_set if not each.exception]
        passed = [each for each in of_set if each.bare.result == "pass"]
        counts = [
            len(of_set),
            *map(exceptions.count, (DATAGRAM, OWN_RDM)),
            *map(results.count, ("skip", "fail", "timeout", "pass")),
            *(sum(not each.shortfall(method) for each in passed) for method in methods),
            sum(ours.connections for each in of_set for ours in each.methods.values()),
        ]
        rows.append(row([name, *counts]))
    return "\n".join(rows)


def row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
