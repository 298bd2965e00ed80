"""ICE (RFC 8445) for one component over UDP: a lite agent and a full one, sans-IO."""

from warp.ice.agent import Agent
from warp.ice.candidates import make_candidate
from warp.ice.config import IceConfig
from warp.ice.full import FullAgent
from warp.ice.lite import LiteAgent
from warp.ice.pair import Pair

__all__ = ["Agent", "FullAgent", "IceConfig", "LiteAgent", "Pair", "make_candidate"]
