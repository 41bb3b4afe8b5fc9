"""Finding NVSHMEM's device library."""

import sys
from pathlib import Path

from agg.errors import BadInput


def find_bitcode(arch: int) -> str:
    """Beside the host library that is loaded, whose version it must have, or else in NVIDIA's wheel."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    folders = [Path(path).parent for path in mapped if "libnvshmem_host" in path][:1]
    folders += [Path(site, "nvidia", "nvshmem", "lib") for site in sys.path]
    for folder in folders:
        for name in (f"libnvshmem_device_sm_{arch}.bc", "libnvshmem_device.bc"):
            if (folder / name).is_file():
                return str(folder / name)
    raise BadInput(
        "Puts between nodes need NVSHMEM's libnvshmem_device.bc, which was not found. Install the gpu extra, with "
        "pip install '.[gpu]' in agg's folder."
    )
