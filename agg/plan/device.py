"""What planning needs to know about the device that one rank runs on."""

from dataclasses import dataclass, replace

from agg.errors import BadInput

OLDEST_ARCH = 80


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    arch: int  # compute capability: 90 for sm_90
    sm_count: int
    shared_bytes: int  # per CTA
    memory_bytes: int

    def check_supported(self) -> None:
        if self.arch < OLDEST_ARCH:
            raise BadInput(
                f"{self.name} is sm_{self.arch}, and the kernel needs sm_{OLDEST_ARCH} (A100) or newer. "
                "Use another GPU, or --placement cpu."
            )

    def share(self, world: int) -> "DeviceSpec":
        """One rank's part under MPS, which hands out SMs in pairs."""
        sm_count = self.sm_count if world == 1 else self.sm_count // world // 2 * 2
        return replace(self, sm_count=sm_count, memory_bytes=self.memory_bytes // world)


# Stands in for a GPU in the interpreter, and in a dry run on a machine that has none.
NOMINAL_H100 = DeviceSpec("nominal H100", arch=90, sm_count=132, shared_bytes=232_448, memory_bytes=79 * 2**30)
