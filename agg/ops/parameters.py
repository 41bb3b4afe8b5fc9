"""The groups of parameters that several kernels take."""

import torch

from agg.comm.fabric import Fabric
from agg.comm.symmetric import Symmetric
from agg.kernels.launch import words
from agg.kernels.protocol.emulated_link import EmulatedLink
from agg.kernels.protocol.signals import AbortFlag, SignalPad
from agg.kernels.protocol.trace_events import Trace


def abort_flag_of(fabric: Fabric) -> AbortFlag:
    flag = fabric.abort_flag
    return AbortFlag(raised=flag.raised, report=flag.report, timeout_ms=flag.timeout_ms)


def signal_pad_of(pad: Symmetric) -> SignalPad:
    return SignalPad(flags=words(pad.local), peer_flags=pad.addresses, world=len(pad.addresses))


def link_of(fabric: Fabric) -> EmulatedLink | None:
    """The link inside a node, if it is rate-limited."""
    return emulated_link(fabric.link_free_at_ns, fabric.link_ns_per_byte, fabric.link_latency_ns)


def whole_link_of(fabric: Fabric) -> EmulatedLink | None:
    """A baseline's one link for both levels, if either is rate-limited. Each such level is a hop."""
    link = fabric.link
    hops = bool(link.rate_limited_bytes_per_s and fabric.local_world > 1) + bool(
        link.inter_bytes_per_s and link.nodes > 1
    )
    return emulated_link(fabric.link_free_at_ns, fabric.whole_link_ns_per_byte, hops * fabric.link_latency_ns)


def emulated_link(free_at_ns: torch.Tensor, ns_per_byte: float, latency_ns: int) -> EmulatedLink | None:
    return EmulatedLink(free_at_ns, ns_per_byte, latency_ns) if ns_per_byte else None


def trace_of(events: torch.Tensor | None, ctas: int) -> Trace:
    return Trace(events=events, end_slot=0 if events is None else len(events) - ctas)
