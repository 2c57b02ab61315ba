"""The engine that flattens, plans and runs a graph of layers."""

from .module import NetworkModule
from .network import Network
from .report import LayerTime
from .stream import Stream

__all__ = ["LayerTime", "Network", "NetworkModule", "Stream"]
