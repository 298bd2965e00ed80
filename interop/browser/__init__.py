"""Real browsers on a test network, driven through their own remote protocols.

    async with chromium(network.client, warp=True) as browser:
        await browser.open(f"http://{network.server.ip}:8080/")
        title = await browser.evaluate("return document.title + args[0]", "!")

Both have a fake microphone and camera, and grant them to pages of the test network's hosts.
"""

from interop.browser.base import Browser, BrowserError
from interop.browser.chromium import chromium, find_chromium
from interop.browser.firefox import find_firefox, firefox

__all__ = ["Browser", "BrowserError", "chromium", "find_chromium", "find_firefox", "firefox"]
