"""ICE (RFC 8445) for one component, over UDP or TCP (RFC 6544): lite and full agents, sans-IO."""

from warp.ice.agent import Agent
from warp.ice.candidates import make_candidate
from warp.ice.config import IceConfig
from warp.ice.full import FullAgent
from warp.ice.lite import LiteAgent
from warp.ice.pair import Pair

__all__ = ["Agent", "FullAgent", "IceConfig", "LiteAgent", "Pair", "make_candidate"]
