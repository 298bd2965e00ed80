"""The page, in Chromium, with scripted models."""

import pytest

from instant_connect.agent.page import add_page
from interop.bench import _clicks
from tests.agent.support import Script
from tests.interop import fixtures

UNTIL = """
for (;;) {
  const found = document.querySelectorAll(args[0]);
  if (found.length >= args[1]) return [...found].map((each) => each.textContent);
  await new Promise((resolve) => setTimeout(resolve, 50));
}
"""


@pytest.mark.slow
async def test_it_shows_text_as_text_and_restores_the_conversation(monkeypatch):
    def with_page(*arguments, make=_clicks.signalling_app, **options):
        add_page(app := make(*arguments, demo=False, **options))
        return app

    monkeypatch.setattr(_clicks, "signalling_app", with_page)
    script = Script(lambda _: "<i>Fine.</i>")
    script.detect = lambda frame: False  # Chromium's fake microphone beeps.
    with fixtures.network() as net:
        async with _clicks.serving(net, script.agent()), fixtures.chromium(net.client) as browser:

            async def until(selector, count=1):
                return await browser.evaluate(UNTIL, selector, count)

            await browser.open(_clicks.URL)
            await until("#call:enabled")
            await browser.click("#call")
            await until(".assistant:not(.provisional)")
            await browser.click("#message")
            await browser.type("<b>Hi</b>\n")
            rows = await until("#transcript li:not(.provisional)", 3)
            assert rows == ["Hello there.", "<b>Hi</b>", "<i>Fine.</i>"]
            await until("#budgets .bar .synthesis")
            for _ in "hang up", "call again":
                await browser.click("#call")
                await until("#message:disabled, #transcript .note")
            assert await until("#transcript .note") == ["The conversation was restored"]
