import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from instant_connect import Capacity, Grant, RateLimit, signalling_app
from instant_connect.http import ratelimit
from tests.instant.running import running
from tests.instant.samples import CANDIDATES, CLIENT_UFRAG, OFFER_TEXT, OFFER_TEXTS
from warp import sdp

both_routes = pytest.mark.parametrize("path", ["/calls", "/tickets"])


@both_routes
@pytest.mark.parametrize("name", sorted(OFFER_TEXTS))
async def test_a_browsers_offer_is_answered(path, name):
    async with running() as run:
        response = await run.post(f"{path}?dcid=0", OFFER_TEXTS[name])
        assert (response.status, response.content_type) == (201, "application/sdp")
        assert response.headers["Location"].startswith("/calls/")
        assert response.headers["Cache-Control"] == "no-store"
        transport = sdp.parse(await response.text()).transport
        assert (transport.lite, transport.setup) == (True, "passive")
        assert [c.address for c in transport.candidates] == run.server.port.addresses
        assert run.calls == []


async def test_a_ticket_states_its_lifetime_and_stores_nothing():
    async with running(lifetime=90) as run:
        response = await run.post("/tickets")
        assert response.headers["Instant-Ticket-Lifetime"] == "90"
        assert not any(run.server.admission.sizes.values())
        assert len(run.server.port.endpoint) == 0


async def test_an_unused_answer_can_be_withdrawn_once():
    async with running() as run:
        location = (await run.post("/calls")).headers["Location"]
        assert [(await run.http.delete(location)).status for _ in range(2)] == [200, 404]
        assert not any(run.server.admission.sizes.values())


@both_routes
async def test_offers_as_people_paste_them(path):
    async with running() as run:
        for body in (
            "\ufeff" + OFFER_TEXT.replace("\n", "\r\n"),
            f"\n\n{OFFER_TEXT}\n\n",
            json.dumps({"type": "offer", "sdp": OFFER_TEXT}),
        ):
            assert (await run.post(path, body)).status == 201


@both_routes
async def test_bad_requests_name_the_cause(path):
    broken = OFFER_TEXT.replace("a=sctp-port:5000", "a=sctp-port:many")
    line = broken.splitlines().index("a=sctp-port:many") + 1
    lite = OFFER_TEXT.replace("t=0 0", "t=0 0\na=ice-lite")
    cases = [
        ("", broken, {}, 400, f"line {line}"),
        ("", lite, {}, 400, "lite"),
        ("", b"\xff\x00\x1b[2J", {}, 400, "line 1"),
        ("", "", {}, 400, "empty"),
        ("", "v" * (sdp.MAX_SIZE + 2), {}, 413, "size"),
        ("", OFFER_TEXT, {"Content-Type": "image/png"}, 415, "application/sdp"),
        *(
            (f"?dcid={value}", OFFER_TEXT, {}, 400, "dcid")
            for value in ("", "x", "-1", "65535", "1&dcid=2", "9" * 5000)
        ),
    ]
    async with running() as run:
        for query, body, headers, status, cause in cases:
            response = await run.post(path + query, body, **headers)
            text = await response.text()
            assert (response.status, response.content_type) == (status, "text/plain"), text
            assert cause in text
            assert text.strip().isprintable()
        assert not any(run.server.admission.sizes.values())


async def test_an_offer_that_fits_no_ticket_can_still_be_signalled():
    offer = OFFER_TEXT.replace("BUNDLE 0 1", f"BUNDLE 0 {'m' * 80}").replace(
        "mid:1", "mid:" + "m" * 80
    )
    async with running() as run:
        response = await run.post("/tickets", offer)
        assert response.status == 422
        assert "200 characters" in await response.text()
        assert (await run.post("/calls", offer)).status == 201


async def test_a_bad_ticket_header_never_spoils_the_offer():
    async with running() as run:
        for claim in ("", ":::", "é" * 300, "a:b:c"):
            response = await run.post("/calls", **{"Instant-Ticket": claim})
            assert (response.status, response.headers["Instant-Ticket-Status"]) == (
                201,
                "malformed",
            )


async def test_the_token_guards_every_route_that_touches_a_call():
    async with running(routes={"token": "sesame"}) as run:
        good = {"Authorization": "bearer sesame"}
        location = (await run.post("/calls", **good)).headers["Location"]
        for wrong in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é"):
            headers = {"Authorization": wrong}
            for path in ("/calls", "/tickets"):
                assert (await run.post(path, **headers)).status == 401
            for method in ("GET", "DELETE"):
                response = await run.http.request(method, location, headers=headers)
                assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert (await run.post("/tickets", **good)).status == 201
        assert (await run.http.get("/healthz")).status == 200
        with pytest.raises(ValueError, match="empty"):
            signalling_app(run.server, token="")


async def test_the_hook_refuses_or_shapes_an_answer():
    async def authorise(request):
        user = request.headers.get("User")
        return user and Grant(context=user.encode(), candidates=CANDIDATES, tickets=user != "old")

    async with running(routes={"authorise": authorise}) as run:
        assert [(await run.post(path)).status for path in ("/calls", "/tickets")] == [403, 403]
        assert [(await run.post(p, User="old")).status for p in ("/calls", "/tickets")] == [
            201,
            503,
        ]
        transport = sdp.parse(await (await run.post("/tickets", User="ada")).text()).transport
        assert list(transport.candidates) == CANDIDATES
        assert run.server.issuer.open(transport.ice.ufrag, CLIENT_UFRAG, 0).terms.context == b"ada"


async def test_only_listed_origins_may_call():
    async with running(routes={"origins": ["https://App.example/"], "token": "t"}) as run:
        ours, theirs = {"Origin": "https://app.example"}, {"Origin": "https://app.example.test"}
        preflight = await run.http.options("/calls", headers=ours)
        assert preflight.status == 204
        assert "Instant-Ticket" in preflight.headers["Access-Control-Allow-Headers"]
        refused = await run.post("/tickets", **ours)  # The page must be able to read an error too.
        assert refused.headers["Access-Control-Allow-Origin"] == ours["Origin"]
        assert "Instant-Ticket-Lifetime" in refused.headers["Access-Control-Expose-Headers"]
        response = await run.post("/calls", Authorization="Bearer t", **theirs)
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers
        own = str(run.http.make_url("/").origin())
        assert (await run.post("/calls", Authorization="Bearer t", Origin=own)).status == 201


async def test_any_origin_gets_no_credentials_and_no_metrics():
    async with running(routes={"origins": ["*"]}) as run:
        headers = (await run.post("/calls", Origin="null")).headers
        assert headers["Access-Control-Allow-Origin"] == "*"
        assert "Access-Control-Allow-Credentials" not in headers
        metrics = await run.http.get("/metrics", headers={"Origin": "null"})
        assert "Access-Control-Allow-Origin" not in metrics.headers


@pytest.mark.parametrize("trusted", [None, "Client"])
async def test_the_rate_limit_believes_only_a_trusted_proxy(trusted):
    routes = {"rate_limit": RateLimit(0.001, burst=2), "client_header": trusted}
    async with running(routes=routes) as run:
        responses = [await run.post("/tickets", Client=f"10.0.0.{n}, 192.0.2.1") for n in range(3)]
        assert [response.status for response in responses] == [201, 201, 429]
        assert int(responses[2].headers["Retry-After"]) > 0
        assert (await run.post("/calls", Client="192.0.2.2")).status == (201 if trusted else 429)


def test_a_rate_refills_by_network_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(ratelimit, "MAX_CLIENTS", 2)
    limit = RateLimit(10, burst=3)
    assert [limit.wait(f"2001:db8::{n}", 5) for n in range(5)] == [0, 0, 0, 0.1, 0.1]
    assert [limit.wait("2001:db8::1", 5.1) for _ in range(2)] == [0, 0.1]
    assert limit.wait("::ffff:192.0.2.1", 5.1) == limit.wait("::ffff:192.0.2.2", 5.1) == 0
    assert limit.wait("2001:db8::1", 5.1) == 0  # Forgotten.


def test_a_proxy_may_name_the_clients_port():
    limit = RateLimit(1, burst=1)
    for first, again in (("192.0.2.1:1", "192.0.2.1"), ("[2001:db8::1]:1", "2001:db8::2")):
        assert (limit.wait(first, 0), limit.wait(again, 0)) == (0, 1)


async def test_a_full_or_draining_server_says_so():
    async with running(capacity=Capacity(expected=1)) as run:
        assert [(await run.post("/calls")).status for _ in range(2)] == [201, 503]
        assert not await run.server.drain(0)
        assert (await run.post("/tickets")).status == 503
        assert (await run.http.get("/healthz")).status == 503
        metrics = await (await run.http.get("/metrics")).text()
        assert 'warp_requests_total{route="calls",status="503"} 1.0' in metrics


async def test_the_routes_can_be_mounted_under_a_prefix():
    async with running() as run:
        site = web.Application()
        site.add_subapp("/rtc", signalling_app(run.server, demo=False))
        async with TestClient(TestServer(site)) as http:
            location = (await http.post("/rtc/calls", data=OFFER_TEXT)).headers["Location"]
            assert (await http.delete(location)).status == 200
            assert (await http.get("/rtc/instant-connect.js")).content_type == "text/javascript"
            assert (await http.get("/rtc/")).status == 404
