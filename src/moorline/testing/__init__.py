"""Brokers to test against: one in memory, and a real throw-away cluster with faults.

For pytest, ``moorline.testing.fixtures`` wraps these.
"""

from moorline.testing._broker import MemoryBroker
from moorline.testing._cluster import REFUSALS_OF_4_3, Cluster
from moorline.testing._node import ClusterError, Node
from moorline.testing._proxy import Proxy
from moorline.testing._records import Record
from moorline.testing._waiting import eventually

__all__ = [
    "REFUSALS_OF_4_3",
    "Cluster",
    "ClusterError",
    "MemoryBroker",
    "Node",
    "Proxy",
    "Record",
    "eventually",
]
