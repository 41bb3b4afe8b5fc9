"""The memory and the peers that the operators need, over the user's own process group."""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_group, _resolve_process_group

from agg.comm.fabric import Fabric
from agg.comm.process_group import join_group, meet_group
from agg.config.names import MAX_WORLD
from agg.errors import BadInput

if TYPE_CHECKING:
    from agg.api.runtime.open_workspace import OpenWorkspace

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
# As NCCL's: in a training job one rank may compile or write a checkpoint for minutes.
_GROUP_TIMEOUT_S = 600.0
# By handle, since a custom operator takes no objects. A workspace stays here until it is closed: freeing it is
# collective, and so no task for the garbage collector.
_OPEN: dict[int, "OpenWorkspace"] = {}
_HANDLES = itertools.count()


class BaseWorkspace:
    """What the operators read of a workspace. torch.compile traces these, and nothing behind the handle."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise BadInput("There is no process group. Call torch.distributed.init_process_group first.")
        self.world_size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        if not 1 <= self.world_size <= MAX_WORLD:
            raise BadInput(f"This rank is not in the group, or it has over {MAX_WORLD} ranks. Use another group.")
        group = group or _get_default_group()
        self._ranks, self._group_name = tuple(dist.get_process_group_ranks(group)), group.group_name

    @property
    def _group(self) -> dist.ProcessGroup:
        """By its name: a group that is held here could not be destroyed."""
        return _resolve_process_group(self._group_name)

    def _register(self, opened: "OpenWorkspace") -> None:
        self._arch, self._nodes, self._handle = opened.fabric.spec.arch, opened.fabric.nodes, next(_HANDLES)
        _OPEN[self._handle] = opened

    def _unregister(self) -> "OpenWorkspace | None":
        return _OPEN.pop(self._handle, None)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model shares the workspace."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A workspace is tied to its processes and cannot be pickled. Save the state_dict().")


class GroupWorkspace(BaseWorkspace):
    """The one that agg keeps for a group. It grows to fit each call, and lasts as long as the process."""

    def __init__(self, group: dist.ProcessGroup, device_type: str, fabric: Fabric | None) -> None:
        super().__init__(group)
        self.sequence_dim = -2  # along which a style last gathered, counted from the end
        bootstrap = meet_group(group, _GROUP_TIMEOUT_S)
        with bootstrap.together("choose its device"):
            self.device = chosen_device(device_type)
            kind = import_open_workspace(self.device)
        with torch.device("cpu"), torch.inference_mode(False):
            self._register(kind(fabric or join_group(group, bootstrap, self.device, {}), None, self._group_name))


_OF_GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupWorkspace] = weakref.WeakKeyDictionary()


def workspace_of(group: dist.ProcessGroup, device_type: str, fabric: Fabric | None = None) -> GroupWorkspace:
    """Collective the first time, when a benchmark may give the fabric that it already has over these ranks."""
    if group not in _OF_GROUPS:
        _OF_GROUPS[group] = GroupWorkspace(group, device_type, fabric)
    return _OF_GROUPS[group]


def warm_up(mesh: DeviceMesh, example: Callable[[], object], *, max_rows: int) -> None:
    """As `Workspace.warm_up`, for the workspace behind `parallelize`, the styles and `symm_mem`. Collective.

    `example` is run twice. Calls like those that it makes on `mesh` are prepared for up to `max_rows` tokens.
    """
    opened = by_handle(workspace_of(group_of(mesh), mesh.device_type)._handle)
    bootstrap, world = opened.fabric.bootstrap, mesh.size()
    with bootstrap.together("check what it is to warm up"):
        if isinstance(example, torch.nn.Module) or not callable(example):
            raise BadInput(f"example is a {type(example).__name__}. Pass a function, as in lambda: model(ids).")
        check_max_rows(max_rows, world)
    bootstrap.require_same({"max_rows": max_rows}, "warm-ups")
    opened.warm_up.like(example, max_rows + -max_rows % world)


def group_of(mesh: object) -> dist.ProcessGroup:
    if not isinstance(mesh, DeviceMesh):
        raise BadInput(f"mesh is a {type(mesh).__name__}. Pass a DeviceMesh, as from init_device_mesh.")
    if mesh.ndim != 1:
        raise BadInput(f'The mesh has {mesh.ndim} dimensions. Pass the tensor-parallel one, as in mesh["tp"].')
    return mesh.get_group()


def check_is_workspace(given: object) -> None:
    if not isinstance(given, BaseWorkspace):
        raise BadInput(f"workspace is a {type(given).__name__}. Pass an agg.Workspace.")


def by_handle(handle: int) -> "OpenWorkspace":
    if handle not in _OPEN:
        raise BadInput("The workspace is closed. Make a new one.")
    return _OPEN[handle]


def check_max_rows(max_rows: object, world: int) -> None:
    if type(max_rows) is not int or not world <= max_rows <= 2**30:
        raise BadInput(f"max_rows cannot be {max_rows!r}. Use {world} to {2**30}, over all ranks.")


def chosen_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise BadInput(f"device cannot be {device!r}. Use cpu or cuda.") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise BadInput(f"device cannot be {device} here. Use cpu, or cuda where torch finds a GPU.")
    if chosen.index not in (None, current := torch.cuda.current_device()):
        raise BadInput(f"device is {chosen}, and the current GPU is {current}. Call torch.cuda.set_device first.")
    return torch.device("cuda", current)


def import_open_workspace(device: torch.device) -> type["OpenWorkspace"]:
    """Triton chooses between compiling and interpreting as a kernel is defined. The user's own are left alone."""
    import triton

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = device.type == "cpu"
        from agg.api.runtime.open_workspace import OpenWorkspace
        from agg.kernels.protocol.instructions import INTERPRETED
    if (device.type == "cpu") != INTERPRETED:
        raise BadInput(f"This process has used agg on another kind of device than {device}. Use one kind in each.")
    return OpenWorkspace
