"""Finds an installed fabtests, and reads its cases from the lists and configurations it ships."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SETS = ("unit", "functional", "short", "multinode", "ubertest")
RANKS = 3
# Only read, never run: it ends by killing every process whose name starts with fi_.
LISTS = "runfabtests.sh"


class Unusable(Exception):
    """The installation lacks something that the runner needs."""


@dataclass(frozen=True)
class Case:
    set: str
    name: str
    # For ubertest: one entry of a configuration.
    entry: str = ""
    # Passes by finding no provider.
    negative: bool = False

    @property
    def connects(self) -> bool:
        return self.set != "unit"

    @property
    def is_datagram(self) -> bool:
        return "dgram" in self.name or "FI_EP_DGRAM" in self.entry

    @property
    def is_rdm(self) -> bool:
        """False where the name doesn't tell, so that such a case is never excused."""
        return (
            bool(re.search(r"^fi_rdm|-e rdm", self.name)) or "FI_EP_RDM" in self.entry
        )

    def bare_providers(self, core: str) -> list[str]:
        """The bare stacks to try, until one passes: the first offers only RDM."""
        layered = f"{core};ofi_rxm"
        if layered in self.entry:
            return [layered]
        if self.entry:
            return [layered, core] if self.is_rdm else [core]
        return [layered, core]

    def commands(self, provider: str, address: str, folder: Path) -> list[list[str]]:
        """The server's command line, then its clients'. Files that they need go in `folder`."""
        if self.entry:
            configuration = folder / "entry.test"
            named = re.sub(r"(?<=prov_name:)[^,]*", f" {provider}", self.entry)
            configuration.write_text(named + "\n")
            program = ["fi_ubertest", "-s", address]
            return [[*program, "-x"], [*program, "-u", str(configuration), address]]
        words = [
            *shlex.split(re.sub("(GOOD|SERVER)_ADDR", address, self.name)),
            "-p",
            provider,
        ]
        if self.set == "unit":
            return [words]
        if self.set == "multinode":
            return [[*words, "-n", str(RANKS), "-s", address]] * RANKS
        return [[*words, "-s", address], [*words, "-s", address, address]]


def find() -> Path | None:
    """The folder of fabtests' programs. A wrong FABTESTS_BIN is an error, not an absence."""
    if named := os.environ.get("FABTESTS_BIN"):
        if not Path(named, LISTS).is_file():
            raise Unusable(
                f"FABTESTS_BIN is {named}, which has no {LISTS}; name fabtests' bin/"
            )
        return Path(named).resolve()
    found = shutil.which(LISTS)
    return Path(found).resolve().parent if found else None


def cases(programs: Path, name: str, core: str) -> list[Case]:
    if name == "ubertest":
        return list(
            ubertest_cases(programs.parent / "share/fabtests/test_configs", core)
        )
    found = [Case(name, line) for line in listed(programs, name)]
    if name == "unit":
        found += [
            Case(name, line, negative=True) for line in listed(programs, "neg_unit")
        ]
    return found


def listed(programs: Path, name: str) -> list[str]:
    script = programs / LISTS
    array = re.search(rf"(?ms)^{name}_tests=\((.*?)^\)", script.read_text())
    lines = re.findall(r'(?m)^\s*"(.+)"', array[1]) if array else []
    if not lines:
        raise Unusable(f"{script} lists no {name}_tests; use fabtests 1.17 or 2.6")
    return lines


def ubertest_cases(folder: Path, core: str) -> Iterator[Case]:
    """Each entry that is flagged as quick, in the configurations of the core and of rxm on it."""
    own = (
        f"{core}/quick.test"
        if (folder / core / "quick.test").exists()
        else f"{core}/all.test"
    )
    seen = set()
    for name in (own, f"ofi_rxm/{core}.test"):
        if not (folder / name).is_file():
            raise Unusable(
                f"{folder / name} is missing; install all of fabtests, or use --sets"
            )
        entries = re.findall(r"{[^}]*}", (folder / name).read_text())
        for number, entry in enumerate(entries, 1):
            meaning = re.sub(r"\s|;ofi_rxm", "", entry)
            if "FT_FLAG_QUICKTEST" in entry and meaning not in seen:
                seen.add(meaning)
                yield Case("ubertest", f"fi_ubertest {name}#{number}", entry)
