"""ICE-TCP at a relay: a client's connection ends here, and its packets go on over UDP."""

import socket

from instant_connect.relay.flows import SocketAddress
from instant_connect.relay.forwarder import Forwarder
from instant_connect.relay.metrics import Tally
from warp.aio.tcp import Connections
from warp.wire import Address

_GENERATION = 65_536


class TcpFront:
    """A connection is kept while its client has a flow, which only a transceiver's reply makes."""

    def __init__(self, listener: socket.socket, forwarder: Forwarder, tally: Tally) -> None:
        self.connections = Connections(
            self._deliver, lambda remote, _: remote in forwarder.flows.by_client
        )
        self._forwarder = forwarder
        self._tally = tally
        self._locals: dict[SocketAddress, Address] = {}
        """Which of this host's addresses each client dialled, since a header does not say."""
        self._older: dict[SocketAddress, Address] = {}
        forwarder.send_tcp = self._send
        self.connections.listen(listener)

    def _deliver(self, data: bytes, remote: Address, local: Address) -> None:
        if len(self._locals) >= _GENERATION:
            self._locals, self._older = {}, self._locals
        self._locals[remote] = local
        self._tally.add("tcp")
        try:
            self._forwarder.from_connection(data, remote)
        except OSError:
            self._forwarder.dropped["socket"] += 1

    def _send(self, data: bytes, client: SocketAddress) -> None:
        if local := self._locals.get(client) or self._older.get(client):
            self.connections.send(data, client, local)
