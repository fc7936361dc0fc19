"""Runs one case on the bare stack and under each method, and judges the difference."""

from dataclasses import dataclass, field
from pathlib import Path

from suite import Case
from trial import NOT_RUN, Bench, Outcome

DATAGRAM, OWN_RDM = "datagram", "core's own RDM"
# fabtests runs this only for a provider named like "tcp;ofi_rxm", and it checks only that name.
OF_LAYERED_NAMES = {"getinfo_util1"}


@dataclass
class Comparison:
    case: Case
    # The bare provider that did best, and how it did.
    provider: str = ""
    bare: Outcome = NOT_RUN
    methods: dict[str, Outcome] = field(default_factory=dict)
    exception: str = ""

    def shortfall(self, method: str) -> str:
        """What the bare stack did and authkey didn't, if anything."""
        if method not in self.methods:
            return ""
        ours = self.methods[method]
        if ours.result == "unproved" or (
            self.bare.result == "pass" and ours.result != "pass"
        ):
            return ours.result
        missing = sorted(self.bare.parts - ours.parts - OF_LAYERED_NAMES)
        return f"lacks {len(missing)}: {', '.join(missing[:8])}" if missing else ""

    def differences(self) -> list[str]:
        return [
            f"{method}: {what}"
            for method in self.methods
            if (what := self.shortfall(method))
        ]


def compare(bench: Bench, case: Case, methods: list[str], folder: Path) -> Comparison:
    if case.is_datagram:
        return Comparison(case, exception=DATAGRAM)
    tried = {}
    for provider in case.bare_providers(bench.core):
        tried[provider] = bench.bare(
            case, provider, folder / provider.replace(";", "+")
        )
        if tried[provider].result in ("pass", "timeout"):
            break
    provider = max(tried, key=lambda name: merit(tried[name]))
    comparison = Comparison(case, provider, tried[provider])
    if case.is_rdm and provider == bench.core:
        # authkey's RDM is rxm's, so it is held to whatever rxm did of the case.
        if comparison.bare.result == "pass":
            comparison.exception = OWN_RDM
        comparison.provider, comparison.bare = next(iter(tried.items()))
    if comparison.bare.result != "timeout":
        comparison.methods = {
            name: bench.protected(case, name, folder / name) for name in methods
        }
    return comparison


def merit(outcome: Outcome) -> tuple[bool, bool, int, bool]:
    result = outcome.result
    return result == "pass", result == "timeout", len(outcome.parts), result != "skip"
