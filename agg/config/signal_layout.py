"""Where signals lie in memory, and what a wait can be for: what the hosts and the kernels must agree in."""

from enum import IntEnum

from agg.config.names import MAX_WORLD

# A signal pad has one row of 4-byte flags per topic, and in each row one flag per rank of the node.
SIGNAL_PAD_TOPICS = 4
SIGNAL_PAD_BYTES = SIGNAL_PAD_TOPICS * MAX_WORLD * 4
# For other nodes, a rank has a row of 8-byte signals for every rank.
NETWORK_ROW_BYTES = 1024


class NetworkTable(IntEnum):
    """The int64 table that describes a rank's network."""

    SIGNALS = 0  # their address
    FREE_AT_NS = 1  # when an emulated network will have delivered all that is booked
    RELAYS = 2  # per rank of this node: its signals, at the row of this rank's counterpart on node 0
    ROUTES = 2 + MAX_WORLD  # a `Route` per step from 1 on


class Wait(IntEnum):
    """What a wait was for. An abort's report is: wait << 48 | peer << 32 | row block."""

    READERS = 1
    SHARD = 2
    ROWS = 3
    LINK = 4
    START = 5
    HOST = 6
    BARRIER = 7
    TILES = 8
    LANDING = 9
    PUT = 10
    FORWARD = 11
    NODES = 12
    PARTIAL = 13
