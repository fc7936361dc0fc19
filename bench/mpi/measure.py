#!/usr/bin/python3
"""Measures MPI under authkey against each library's own defaults, and prints Markdown tables.

It needs the hosts of scripts/two-hosts. BENCH_LIBRARIES and BENCH_MPI_ROUNDS narrow it.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
DEPS = Path(os.environ.get("AUTHKEY_DEPS", CACHE / "authkey"))
AUTHKEY = os.environ.get("AUTHKEY", f"{ROOT}/target/release/authkey")
NAMES = {"openmpi4": "Open MPI 4", "openmpi5": "Open MPI 5", "mpich": "MPICH"}
LIBRARIES = os.environ.get("BENCH_LIBRARIES", " ".join(NAMES)).split()
ROUNDS = int(os.environ.get("BENCH_MPI_ROUNDS", "5"))
LAYOUTS = {
    "a,a": "One host",
    "a,a,b": "Within one of two hosts",
    "a,b": "Between hosts",
}
TARGETS = {"lammps": 1.03, "time": 1.2, "memory": 1.5}
MESSAGE_TARGET = 1.1

Samples = Iterator[tuple[str, float]]
# By layout and row, then by library and whether it was protected.
Table = dict[str, dict[str, dict[tuple[str, bool], list[float]]]]


def launch(library: str, hosts: str, is_protected: bool, command: list[str]) -> str:
    """Gives the job's output. authkey's status and last line prove that it carried the job."""
    prefix = [AUTHKEY, "run", "--"] if is_protected else []
    words = [
        "timeout",
        "-k5",
        "300",
        *prefix,
        f"{ROOT}/scripts/mpirun",
        library,
        hosts,
        *command,
    ]
    ran = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    is_carried = "b" not in hosts or re.search(
        r": [1-9]\d* connections? allowed", ran.stderr
    )
    if ran.returncode != 0 or (is_protected and not is_carried):
        sys.exit(f"bench: {' '.join(words)} failed:\n{ran.stderr}")
    return ran.stdout


def values(output: str) -> Samples:
    for name, value in re.findall(r"^(\S+) ([\d.]+)$", output, re.MULTILINE):
        yield name, float(value)


def measure(library: str, hosts: str, is_protected: bool) -> Samples:
    programs = f"{ROOT}/target/test-programs/{library}"
    yield from values(
        launch(library, hosts, is_protected, [f"{programs}/bench-messages"])
    )
    # The rest keeps all its ranks busy, and so has no place in a layout with one that sleeps.
    if hosts.count(",") > 1:
        return
    # Debian's LAMMPS is built with Open MPI 4, whose ABI version 5 keeps.
    if library != "mpich":
        path = (
            [f"LD_LIBRARY_PATH={DEPS}/{library}/lib"] if library == "openmpi5" else []
        )
        script = f"{ROOT}/bench/mpi/liquid.lammps"
        output = launch(
            library,
            hosts,
            is_protected,
            ["env", *path, "lmp", "-log", "none", "-in", script],
        )
        yield (
            "lammps",
            float(re.findall(r"Loop time of ([\d.]+) on 2 procs", output)[0]),
        )
    sixteen = ",".join(host for host in hosts.split(",") for _ in range(8))
    yielding = ["OMPI_MCA_mpi_yield_when_idle=1", "MPIR_CVAR_ENABLE_HEAVY_YIELD=1"]
    began = time.monotonic()
    output = launch(
        library, sixteen, is_protected, ["env", *yielding, f"{programs}/bench-memory"]
    )
    yield "time", time.monotonic() - began
    yield from values(output)


def label(row: str) -> str:
    if row in TARGETS:
        return {
            "lammps": "LAMMPS, s",
            "time": "16 ranks: the whole job, s",
            "memory": "16 ranks: a rank's MiB",
        }[row]
    kind, size = row.split("-")
    unit, suffix = next(
        (unit, suffix)
        for unit, suffix in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B"))
        if int(size) >= unit
    )
    return f"{kind.capitalize()} of {int(size) // unit} {suffix}, µs"


def cell(row: str, defaults: list[float], protected: list[float]) -> str:
    if not defaults:
        return ""
    ratio = median(protected) / median(defaults)
    text = f"{ratio:.2f}x"
    if ratio > TARGETS.get(row, MESSAGE_TARGET):
        text = f"**{text}**"
    return f"{number(median(protected))} / {number(median(defaults))} = {text}"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    table: Table = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AUTHKEY_HOME"] = f"{scratch}/home"
        # The first job enrols both hosts.
        launch(
            LIBRARIES[0],
            "a,b",
            True,
            [f"{ROOT}/target/test-programs/{LIBRARIES[0]}/bench-memory"],
        )
        for turn in range(ROUNDS):
            print(f"bench: MPI, round {turn + 1}", file=sys.stderr)
            for library in LIBRARIES:
                for hosts in LAYOUTS:
                    for is_protected in (turn % 2 == 0, turn % 2 == 1):
                        for row, value in measure(library, hosts, is_protected):
                            table[hosts][row][library, is_protected].append(value)
    print("\n## MPI against its own defaults\n")
    print(
        f"A cell is authkey's median of {ROUNDS} rounds over the defaults'. A ratio in bold is above its target."
    )
    for hosts, rows in table.items():
        print(
            f"\n| {LAYOUTS[hosts]} | {' | '.join(NAMES[library] for library in LIBRARIES)} |"
        )
        print("|---|" + "--:|" * len(LIBRARIES))
        for row, samples in rows.items():
            cells = (
                cell(row, samples[library, False], samples[library, True])
                for library in LIBRARIES
            )
            print(f"| {label(row)} | {' | '.join(cells)} |")


main()
