"""A transceiver's shared audio sockets: one to each backend process, while it has calls there."""

import asyncio
from functools import partial

from yarl import URL

from instant_connect.fleet import websocket
from instant_connect.fleet.link_socket import NORMAL, LinkSocket
from instant_connect.fleet.shared_audio import SharedAudio


class AudioPool:
    def __init__(self) -> None:
        self._open: dict[URL, SharedAudio] = {}
        self._dialling: dict[URL, asyncio.Event] = {}

    async def join(self, url: URL, link: str, audio: LinkSocket) -> None:
        """Give `audio` a stream on the socket to `url`. If another link is dialling it, wait for
        that one, and dial only if it has failed."""
        while dialling := self._dialling.get(url):
            await dialling.wait()
        shared = self._open.get(url)
        if shared is None or shared.socket.disconnected:
            shared = await self._dial(url)
        shared.open(link, audio)

    async def _dial(self, url: URL) -> SharedAudio:
        shared = SharedAudio(partial(self._release, url))
        self._dialling[url] = asyncio.Event()
        try:
            await websocket.connect(shared.socket, url)
            if shared.socket.disconnected:
                raise ConnectionResetError(0, "the shared socket closed at once")
        except BaseException:
            shared.socket.abort()
            raise
        finally:
            self._dialling.pop(url).set()
        self._open[url] = shared
        return shared

    def _release(self, url: URL, shared: SharedAudio) -> None:
        if self._open.get(url) is shared:
            del self._open[url]
        shared.socket.abort(NORMAL)
