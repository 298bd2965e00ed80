"""Two fresh network namespaces, joined by a path that delays, loses and records datagrams.

    with Network(Link(rtt=0.2, loss=0.1), seed=1) as network:
        with network.server.entered():
            listener = socket.create_server((network.server.ip, 8080))
        network.client.popen(["curl", f"http://{network.server.ip}:8080"]).wait()
        datagrams = network.capture()

At any time, `network.block_udp = True` lets only TCP through, and `network.client.move(OTHER_IP)`
gives a host a new address.

It needs Linux, /dev/net/tun, iproute2, and CAP_SYS_ADMIN with CAP_NET_ADMIN: root has them, and so
does anyone under `unshare --user --map-root-user --net`.
"""

from interop.net.host import Host
from interop.net.network import OTHER_IP, Crossing, Network
from warp.sim.link import Link

__all__ = ["OTHER_IP", "Crossing", "Host", "Link", "Network"]
