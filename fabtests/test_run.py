"""Tests that the runner sees each kind of difference. It needs no fabtests: the cases are scripts
that replace it, and libfabric's own fi_pingpong makes their connections."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

RUN = Path(__file__).with_name("run")
RUN_TIMEOUT = 120

# Each is called as: -p PROVIDER -s ADDRESS [SERVER]
PINGPONG = 'exec fi_pingpong -p "$2" -e rdm -I 1 -S 8 $5'
UNDER_AUTHKEY = '[ "$2" = authkey ] &&'
ONLY_ON_THE_CORE = '[ "$2" = tcp ] || exit 61'
CASES = {
    "fi_same": PINGPONG,
    "fi_fails": f"{UNDER_AUTHKEY} exit 1; exit 0",
    "fi_skips": f"{UNDER_AUTHKEY} exit 61; exit 0",
    "fi_hangs": f"{UNDER_AUTHKEY} exec sleep 60; exit 0",
    "fi_bypasses": 'exec env -u FI_PROVIDER fi_pingpong -p "tcp;ofi_rxm" -e rdm -I 1 -S 8 $5',
    "fi_leaves_out": f'{UNDER_AUTHKEY} {PINGPONG}; echo "Running extra [a part]...PASS!"',
    "fi_msg_of_the_core": ONLY_ON_THE_CORE,
    "fi_rdm_of_the_core": ONLY_ON_THE_CORE,
    "fi_rdm_flaky": f'[ "$2" = "tcp;ofi_rxm" ] && exit 1; {PINGPONG}',
    "fi_dgram": "exit 1",
}


class Runner(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, body in CASES.items():
            (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.folder / name).chmod(0o755)
        lines = "".join(f'\t"{name}"\n' for name in CASES)
        (self.folder / "runfabtests.sh").write_text(f"functional_tests=(\n{lines})\n")

    def expect(
        self, status: int, text: str, *arguments: str, **environment: str
    ) -> None:
        ran = subprocess.run(
            [RUN, "--sets", "functional", "--methods", "key", *arguments],
            env={
                **os.environ,
                "FABTESTS_BIN": str(self.folder),
                "TMPDIR": str(self.folder),
            }
            | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
            timeout=RUN_TIMEOUT,
        )
        self.assertIn(text, ran.stdout)
        self.assertEqual(ran.returncode, status, ran.stdout)

    def test_parity_passes_and_counts_the_exceptions(self) -> None:
        totals = "| functional | 3 | 1 | 1 | 0 | 0 | 0 | 1 | 1 | 1 | 2 |"
        self.expect(
            0, totals, "--only", "same|rdm_of|dgram", "--methods", "tpm,key", "--doze"
        )

    def test_a_failure_differs(self) -> None:
        self.expect(1, "DIFFERS (key: fail)", "--only", "fails")

    def test_a_skip_differs(self) -> None:
        self.expect(1, "DIFFERS (key: skip)", "--only", "skips")

    def test_a_hang_differs(self) -> None:
        self.expect(
            1,
            "(key: timeout)",
            "--only",
            "hangs",
            "--limit",
            "2",
            "--head-start",
            "0.1",
        )

    def test_a_pass_that_went_round_authkey_differs(self) -> None:
        self.expect(1, "DIFFERS (key: unproved)", "--only", "bypasses")

    def test_a_part_left_out_differs(self) -> None:
        self.expect(1, "DIFFERS (key: lacks 1: extra)", "--only", "leaves_out")

    def test_only_rdm_of_the_core_is_excused(self) -> None:
        self.expect(1, "DIFFERS (key: skip)", "--only", "msg_of_the_core")

    def test_rxm_is_not_taken_for_the_cores_own_rdm(self) -> None:
        self.expect(1, "| functional | 1 | 0 | 0 | 0 | 1 | 0 | 0 |", "--only", "flaky")

    def test_a_resumed_run_repeats_only_what_did_not_end_or_was_set_otherwise(
        self,
    ) -> None:
        logs = self.folder / "logs"
        again = ("--only", "fails", "--resume", str(logs))
        self.expect(1, "DIFFERS (key: fail)", *again)
        (self.folder / "fi_fails").write_text(f"#!/bin/sh\n{CASES['fi_skips']}\n")
        self.expect(1, "DIFFERS (key: fail)", *again)
        (logs / "functional/fi_fails/key/ended").unlink()
        self.expect(1, "DIFFERS (key: skip)", *again)
        (self.folder / "fi_fails").write_text(f"#!/bin/sh\n{PINGPONG}\n")
        self.expect(0, "PASSED", *again, "--limit", "100")
        self.assertTrue(logs.exists())

    def test_comparing_nothing_fails(self) -> None:
        self.expect(1, "passed no case", "--only", "dgram")
        self.expect(2, "matches no case", "--only", "absent")

    def test_an_absent_fabtests_is_a_skip_but_a_misnamed_one_an_error(self) -> None:
        self.expect(0, "SKIPPED", FABTESTS_BIN="", PATH=str(self.folder / "empty"))
        self.expect(2, "FABTESTS_BIN is", FABTESTS_BIN=str(self.folder / "empty"))
