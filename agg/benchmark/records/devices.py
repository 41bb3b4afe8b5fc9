"""A listing of GPUs: `agg list devices --json` writes it, and `agg tune --devices` reads it."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from agg.benchmark.records.results import Extent, Positive, Record
from agg.benchmark.records.store import first_fault
from agg.config.device import DeviceSpec
from agg.config.targets import arch_of
from agg.errors import BadInput
from agg.files import read_text

_REMEDY = "Write it with agg list devices --json on the machine that has the GPU."


class ListedDevice(Record):
    index: int = 0
    name: str
    arch: Annotated[str, Field(pattern="^sm_[1-9][0-9]{1,2}$")]
    sm_count: Annotated[int, Field(gt=0, le=1024)]
    shared_bytes: Extent
    memory_bytes: int = 0
    max_clock_mhz: Positive | None = None

    @classmethod
    def of(cls, index: int, spec: DeviceSpec, max_clock_mhz: float | None) -> "ListedDevice":
        facts = {"index": index, "arch": f"sm_{spec.arch}", "max_clock_mhz": max_clock_mhz}
        return cls.model_validate(vars(spec) | facts)


class Listing(Record):
    devices: list[ListedDevice]


def read_devices(path: Path) -> list[DeviceSpec]:
    """Each kind of GPU once."""
    text = read_text(path, "device listing")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The device listing {path} is not JSON ({error}). {_REMEDY}") from None
    if not isinstance(document, dict) or "devices" not in document:
        raise BadInput(f'The device listing {path} has no "devices" key. {_REMEDY}')
    try:
        devices = Listing.model_validate(document).devices
    except ValidationError as error:
        raise BadInput(f"The device listing {path} is damaged at {first_fault(error)}. {_REMEDY}") from None
    if not devices:
        raise BadInput(f"The device listing {path} has no devices. {_REMEDY}")
    specs = (DeviceSpec(one.name, arch_of(one.arch) or 0, one.sm_count, one.shared_bytes, 0) for one in devices)
    return list(dict.fromkeys(specs))
