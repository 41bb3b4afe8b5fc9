"""Where signals lie in memory, and what a wait can be for: what the hosts and the kernels must agree in."""

from enum import IntEnum

from agg.config.names import MAX_WORLD

# A signal pad has a 4-byte flag per rank of the node.
SIGNAL_PAD_BYTES = MAX_WORLD * 4
# For other nodes, a rank has a row of 8-byte signals for every rank.
NETWORK_ROW_BYTES = 2048


class NetworkTable(IntEnum):
    """The int64 table that describes a rank's network."""

    SIGNALS = 0  # their address
    FREE_AT_NS = 1  # when an emulated network will have delivered all that is booked
    ROUTES = 2  # a `Route` per step from 1 on


class Wait(IntEnum):
    """What a wait was for. An abort's report is: wait << 48 | peer << 32 | row or put."""

    READERS = 1
    ROWS = 3
    LINK = 4
    START = 5
    HOST = 6
    BARRIER = 7
    TILES = 8
    LANDING = 9
    PUT = 10
    NODES = 12
    PARTIAL = 13
    TOKENS = 14
