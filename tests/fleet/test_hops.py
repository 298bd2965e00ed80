import socket

from instant_connect.relay import hops
from instant_connect.tickets.route import Route
from tests.fleet.support import eventually


async def test_a_name_is_followed_and_outlives_a_failure_of_dns(monkeypatch):
    answers, asked, found = {}, [], {}

    def look_up(host, port, family, kind, flags):
        if not flags & socket.AI_NUMERICHOST:
            asked.append(host)
            if host in answers:
                return [(family, kind, 0, "", (answers[host], 0))]
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    async def two_more_look_ups():
        count = len(asked)
        await eventually(lambda: len(asked) > count + 1)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(hops, "INTERVAL", 0.01)
    follower, route = hops.Hops(socket.AF_INET, found.__setitem__), Route(1, 0)
    follower.update({route: ("pod", 5000)})
    await two_more_look_ups()
    assert found == {}
    for ip in "192.0.2.1", "192.0.2.2":
        answers["pod"] = ip
        await two_more_look_ups()
        assert found == {route: (ip, 5000)}
    answers.clear()
    await two_more_look_ups()
    assert found == {route: ("192.0.2.2", 5000)}
    follower.update({})
    assert found == {route: None}
