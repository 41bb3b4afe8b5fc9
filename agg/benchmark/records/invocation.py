"""The command and the variables of a run, in a form that is safe to share."""

import getpass
import os
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

_RELEVANT = ("AG_GEMM_", "CUBLAS", "CUDA_", "FI_", "NCCL_", "NVSHMEM_", "OMP_", "PYTORCH_", "TORCH_", "TRITON_")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CRED|USER|LOGIN")
_IDENTIFYING = re.compile("HOST|ADDR|_ID$|_UID")
# A number is recorded under any other name. Text might be a path or a person's name, so it is only for these.
_NUMBERS = re.compile(r"-?[0-9]{1,12}[KMGkmg]?(,[0-9]{1,3})*")
_TEXT_NAMES = re.compile(
    "CUBLAS_WORKSPACE_CONFIG|CUDA_MODULE_LOADING|FI_PROVIDER|PYTORCH_(CUDA_)?ALLOC_CONF|NVSHMEM_REMOTE_TRANSPORT"
    "|NCCL_(ALGO|PROTO|DEBUG|NET|IB_HCA|SOCKET_IFNAME|P2P_LEVEL|NET_GDR_LEVEL)"
)
_PATH_FLAGS = ("--out", "--model", "--link", "--routing", "--save-json", "--compare-to", "--space", "--devices")
_LIST_FLAGS = ("--model", "--link", "--routing")
_RATE = re.compile(r"[0-9.\s]+[mgt]b/s\s*", re.IGNORECASE)
_FOLDERS = re.compile(r"""(?<=['"])/[^'"]*/|(?<![\w/])/[^\s'"]*/""")
_ADDRESS = re.compile(r"\b[0-9]{1,3}(\.[0-9]{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f:.]+[^\]]*\]|\b[\w.-]+:[0-9]{4,5}\b")


def describe_invocation(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    variables = {
        name: value if _is_harmless(name, value) else "(set)"
        for name, value in sorted(environ.items())
        if name.startswith(_RELEVANT) and name.isascii() and not _SECRET.search(name.upper())
    }
    arguments = (_anonymous(argument, before) for before, argument in pairwise(["", *command]))
    return {"command": shlex.join(arguments), "variables": variables}


def _is_harmless(name: str, value: str) -> bool:
    if _TEXT_NAMES.fullmatch(name):
        return value.isascii() and "/" not in value
    return bool(_NUMBERS.fullmatch(value)) and not _IDENTIFYING.search(name)


def _anonymous(argument: str, before: str) -> str:
    """A path keeps only its last part, without this user's or host's name."""
    flag, value = re.fullmatch(r"(--[\w-]+=)?(.*)", argument, re.DOTALL).groups("")  # type: ignore[union-attr]
    option = flag.rstrip("=") or before
    if option == "--plugin" and "=" in value:
        name, _, value = value.partition("=")
        flag += f"{name}="
    items = value.split(",") if option in _LIST_FLAGS and not os.path.exists(value) else [value]
    # A file's name need not be valid UTF-8.
    return (flag + ",".join(_last_part(item, option) for item in items)).encode(errors="replace").decode()


def _last_part(value: str, option: str) -> str:
    if ("/" in value or "." in value or option in _PATH_FLAGS) and not _RATE.fullmatch(value):
        return _without_own_names(os.path.basename(value.rstrip("/")))
    return value


def anonymous_message(text: str) -> str:
    """Without folders, network addresses, or this user's or host's name."""
    if len(home := os.path.expanduser("~")) > 1:  # its name may hold spaces
        text = text.replace(home, "/home")
    return _without_own_names(_ADDRESS.sub("ADDRESS", _FOLDERS.sub("", text)))


def _without_own_names(text: str) -> str:
    for name, stand_in in _own_names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text, flags=re.IGNORECASE)
    return text


def _own_names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    return {name: stand_in for name, stand_in in names.items() if name}
