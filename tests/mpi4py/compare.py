#!/usr/bin/python3
"""Runs mpi4py's test suite under authkey, and with each library's defaults: compare.py LIBRARY

Only the tests that didn't pass under authkey are run with the defaults.
It needs the hosts of scripts/two-hosts. It fails if a test does worse under authkey. It leaves
out those that known.txt lists with their evidence.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
DEPS = Path(os.environ.get("AUTHKEY_DEPS", CACHE / "authkey"))
LIBRARIES = ["openmpi4", "openmpi5", "mpich4", "mpich", "mvapich", "intel"]
# From the best to the worst. A test that only started has hung or crashed.
OUTCOMES = ["passed", "skipped", "failed", "started"]
MAX_RESTARTS = 30
MIN_PASSED = 1000
ONE_HOST, TWO_HOSTS = "a,a", "a,b"
# These tests take a quarter of the time and use no communicator, so they run only on one host.
LOCAL_TESTS = "test_datatype.*"

Results = dict[str, str]


def rank_command(library: str, logs: Path) -> list[str | Path]:
    libmpi = (
        "libmpi.so.40" if library == "openmpi4" else DEPS / library / "lib/libmpi.so"
    )
    python: list[str | Path] = [DEPS / "mpi4py/bin/python", "-B", HERE / "record.py"]
    # Spawned processes need these too, and get only what the launcher has.
    os.environ["MPI4PY_LIBMPI"] = str(libmpi)
    if library == "intel":
        # As its vars.sh does. Left to choose on one host, it crashes in MPI_Open_port.
        folder = str(DEPS / "intel/lib")
        os.environ |= {
            "LD_LIBRARY_PATH": folder,
            "FI_PROVIDER_PATH": folder,
            "I_MPI_FABRICS": "shm:ofi",
        }
    elif library == "mvapich":
        # It has MPICH's ABI, but not the name that the wheel asks for.
        (logs / "libmpi.so.12").symlink_to(libmpi)
        os.environ["LD_LIBRARY_PATH"] = f"{logs}:{DEPS}/mvapich/lib"
    forward = ["-x", "MPI4PY_LIBMPI"] if library.startswith("openmpi") else []
    return [*forward, *python, DEPS / "mpi4py/test", logs]


def read_logs(logs: Path) -> Results:
    """Each test's worst outcome on any rank, up to the first that one of them didn't finish."""
    ranks = []
    for log in list(logs.glob("rank-*")):
        ranks.append(dict(line.split() for line in log.read_text().splitlines()))
        log.unlink()
    worst: Results = {}
    for test in max(ranks, key=len, default={}):
        worst[test] = max(
            (rank.get(test, "started") for rank in ranks), key=OUTCOMES.index
        )
        if worst[test] == "started":
            break
    return worst


def run_suite(
    prefix: list[str | Path], library: str, hosts: str, logs: Path, omitted: list[str]
) -> Results:
    """Runs the tests that aren't omitted. If one ends the job, a new job runs the rest."""
    logs.mkdir()
    results: Results = {}
    command = [
        *prefix,
        ROOT / "scripts/mpirun",
        library,
        hosts,
        *rank_command(library, logs),
    ]
    for _ in range(MAX_RESTARTS):
        (logs / "done").write_text(
            "".join(f"{test}\n" for test in [*omitted, *results])
        )
        with open(logs / "output", "a") as output:
            limited = ["timeout", "-k", "5", "900", *command]
            status = subprocess.call(
                limited,
                cwd=logs,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        new = read_logs(logs)
        results |= new
        if "started" not in new.values():
            ended_well = status == 0 or "failed" in new.values()
            return results | {"the job's end": "passed" if ended_well else "failed"}
    sys.exit(f"the suite keeps ending early; see {logs}/output")


def was_carried(home: Path, hosts: str) -> bool:
    """Whether each host opened the provider, and any two connected through it."""
    lines = [
        line for file in home.glob("audit/*") for line in file.read_text().splitlines()
    ]
    records = [json.loads(line) for line in lines]
    opened = {record["node"] for record in records if record["event"] == "open"}
    crossed = any(
        record["event"] == "allow" and record["peer_node"] != record["node"]
        for record in records
    )
    for file in home.glob("audit/*"):
        file.unlink()
    return opened == set(hosts.split(",")) and crossed == (len(opened) > 1)


def known_failures(library: str, hosts: str) -> list[str]:
    lines = (HERE / "known.txt").read_text().splitlines()
    entries = (line.split() for line in lines if line and not line.startswith("#"))
    return [
        pattern
        for name, where, pattern in entries
        if name == library and where in (hosts, "*")
    ]


def compare(library: str, hosts: str, work: Path) -> bool:
    # The suite's tests of MPI_Comm_join connect their ranks by a socket of their own.
    authkey: list[str | Path] = [
        ROOT / "target/release/authkey",
        "run",
        "--allow-unprotected",
        "--",
    ]
    omitted = known_failures(library, hosts)
    if hosts == TWO_HOSTS:
        omitted.append(LOCAL_TESTS)

    def run(name: str, prefix: list[str | Path], omitted: list[str]) -> Results:
        began, logs = time.monotonic(), work / f"{library}-{hosts}-{name}"
        results = run_suite(prefix, library, hosts, logs, omitted)
        counts = Counter(results.values())
        summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
        summary = summary.replace("started", "hung or crashed")
        seconds = time.monotonic() - began
        print(f"{library} on {hosts}, {name}: {summary} in {seconds:.0f} s", flush=True)
        return results

    protected = run("authkey", authkey, omitted)
    passed = [test for test, outcome in protected.items() if outcome == "passed"]
    defaults = run("defaults", [], omitted + passed)
    is_good = (
        was_carried(work / "home", hosts)
        and Counter(protected.values())["passed"] >= MIN_PASSED
    )
    if not is_good:
        print("  authkey did not carry the suite")
    for test in sorted(defaults | protected):
        before, after = defaults.get(test, "passed"), protected.get(test, "started")
        if OUTCOMES.index(after) > OUTCOMES.index(before):
            print(f"  WORSE: {test}: {before}, but under authkey {after}")
            is_good = False
    return is_good


def main() -> int:
    if len(sys.argv) != 2 or sys.argv[1] not in LIBRARIES:
        sys.exit(f"name one of: {' '.join(LIBRARIES)}")
    library = sys.argv[1]
    work = Path(tempfile.mkdtemp(prefix="authkey-mpi4py."))
    # Spawned processes outnumber the cores.
    os.environ |= {
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    }
    os.environ["AUTHKEY_HOME"] = str(work / "home")
    verdicts = [compare(library, hosts, work) for hosts in (ONE_HOST, TWO_HOSTS)]
    if all(verdicts):
        subprocess.check_call(["rm", "-r", work])
    else:
        print(f"the suite's output is in {work}")
    print(f"{library}: {verdicts.count(True)} passed, {verdicts.count(False)} failed")
    return int(not all(verdicts))


sys.exit(main())
