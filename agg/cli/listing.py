"""agg list"""

import json
from typing import Annotated

from typer import Argument, Option

from agg.benchmark.placements.peak import find_max_clock
from agg.benchmark.plan.axes import describe_benches
from agg.benchmark.records.devices import ListedDevice, Listing
from agg.benchmark.report.console import print_note, print_report
from agg.benchmark.report.grid import ABSENT, Grid, Notes, as_text
from agg.comm.topology import count_gpus, describe_gpu
from agg.config.names import choose


def list_things(
    what: Annotated[str, Argument(metavar="devices|benches")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List this machine's GPUs, or the operators with their axes."""
    listers = {"devices": _list_devices, "benches": _list_benches}
    listers[choose("list", what, listers)](as_json)


def _list_devices(as_json: bool) -> None:
    devices = [
        ListedDevice.of(index, spec, clock.mhz if (clock := find_max_clock(index)) else None)
        for index in range(count_gpus())
        if (spec := describe_gpu(index))
    ]
    if not devices:
        print_note("No NVIDIA GPU is visible. The cpu placement and agg tune --arch need none.")
    if as_json:
        print_report(Listing(devices=devices).model_dump_json(indent=2) + "\n")
    elif devices:
        headings = [("GPU",), ("arch",), ("SMs",), ("shared bytes",), ("memory GiB",), ("max MHz",)]
        rows = [
            [
                f"{device.index}: {device.name}", device.arch, str(device.sm_count), f"{device.shared_bytes:,}",
                f"{device.memory_bytes / 2**30:.1f}",
                f"{device.max_clock_mhz:g}" if device.max_clock_mhz else ABSENT,
            ]
            for device in devices
        ]  # fmt: skip
        print_report(Grid(headings, rows).text())


def _list_benches(as_json: bool) -> None:
    benches = describe_benches()
    notes = [
        Notes(
            [
                f"impls: {', '.join(bench['impls'])}",
                *(f"{axis['name']}: {axis['accepts']}" for axis in bench["axes"]),
            ],
            f"{bench['name']}: {bench['summary']}",
        )
        for bench in benches
    ]
    print_report(json.dumps({"benches": benches}, indent=2) + "\n" if as_json else as_text(notes))
