"""GPU architectures, and values that differ between them."""

import re
from dataclasses import dataclass

from agg.errors import BadInput

DEFAULT_BRANCH = "default"
_TARGET = re.compile("sm_([1-9][0-9]{1,2})")


def arch_of(target: str) -> int | None:
    """90 for sm_90, and None for anything that is no such name."""
    found = _TARGET.fullmatch(target)
    return int(found[1]) if found else None


@dataclass(frozen=True, init=False, repr=False)
class ByTarget:
    """An option's value for each architecture, as in `ByTarget(sm_90=4, sm_80=3, default=2)`.

    A GPU takes the branch with exactly its compute capability, or else `default`. The values are checked by the
    option that they are given to.
    """

    branches: tuple[tuple[str, object], ...]

    def __init__(self, /, **branches: object) -> None:
        if not branches:
            raise BadInput("A value by target needs a branch. Add one, as in sm_90 = 4 or default = 2.")
        for target in branches:
            if target != DEFAULT_BRANCH and arch_of(target) is None:
                raise BadInput(
                    f"{target!r} is not a target. Use default, or a name such as sm_80, sm_90 or sm_100."
                )
        object.__setattr__(self, "branches", tuple(sorted(branches.items(), key=lambda branch: branch[0])))

    def __repr__(self) -> str:
        return f"ByTarget({', '.join(f'{target}={value!r}' for target, value in self.branches)})"

    def __str__(self) -> str:
        """Short, for a row's id."""
        return "+".join(f"{target}={value}" for target, value in self.branches)

    def get(self, target: str) -> object:
        """None if neither `target` nor the default has a branch."""
        branches = dict(self.branches)
        return branches.get(target, branches.get(DEFAULT_BRANCH))

    def pick(self, arch: int, what: str) -> object:
        value = self.get(f"sm_{arch}")
        if value is None:
            has = ", ".join(target for target, _ in self.branches)
            raise BadInput(f"{what} has no value for sm_{arch}, only for {has}. Add a branch sm_{arch} or default.")
        return value
