"""Makes a conda-forge environment on a machine with no conda: conda_create.py FOLDER SPEC..."""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def create(folder: Path, specs: list[str]) -> None:
    records = await solve(
        ["conda-forge"], specs, virtual_packages=VirtualPackage.detect()
    )
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), sys.argv[2:]))
