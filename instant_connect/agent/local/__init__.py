"""The default stages, which run on this machine's CPU."""

from instant_connect.agent.local.files import ModelError, Models
from instant_connect.agent.local.loading import load_stages

__all__ = ["ModelError", "Models", "load_stages"]
