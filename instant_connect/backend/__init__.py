"""The application's end of the backend protocol, which carries calls from a transceiver."""

from instant_connect.backend.call import BackendCall
from instant_connect.backend.server import Backend

__all__ = ["Backend", "BackendCall"]
