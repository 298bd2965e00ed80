"""A cascade of detection, recognition, chat and synthesis. It is not a duplex model."""

from instant_connect.agent.cascade.cascade import Cascade, asks_for_work
from instant_connect.agent.cascade.remote import EndpointChat
from instant_connect.agent.cascade.stages import Chat, Speech, Stages

__all__ = ["Cascade", "Chat", "EndpointChat", "Speech", "Stages", "asks_for_work"]
