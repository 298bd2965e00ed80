"""The server's guards fail closed, and its timers survive a clock that is set back."""

import os

import pytest
from aiohttp import web

from instant_connect.tickets.admission import Admission
from instant_connect.tickets.keys import KeyFile
from instant_connect.tickets.ticket import Issuer
from tests.instant.running import running
from tests.instant.samples import CLIENT_UFRAG, KEYS, NOW, OFFER_TEXT, check, issue
from warp.parameters import IceCredentials
from warp.stun import COOKIE, Message


@pytest.mark.parametrize("verdict", [web.HTTPForbidden, lambda: "denied"], ids=["response", "text"])
async def test_only_a_grant_authorises(verdict):
    async def authorise(request):
        return verdict()

    async with running(routes={"authorise": authorise}) as run:
        call = f"/calls/{run.server.answer(OFFER_TEXT).call_id}"
        assert (await run.http.delete(call)).status == 403
        assert (await run.post("/calls")).status == 403


def test_timers_run_on_after_the_clock_is_set_back():
    admission = Admission(Issuer(KEYS))
    admission.overdue(NOW + 3600)
    ice = issue(admission.issuer, now=NOW + 3600).identity.ice
    assert admission.admit(check(ice), NOW)
    admission.expect(IceCredentials.generate(os.urandom), CLIENT_UFRAG, None, NOW)
    assert admission.overdue(NOW + 9) == []
    assert admission.overdue(NOW + 31) == [ice.ufrag]
    assert admission.sizes["expected"] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_gives_away_no_file_but_the_keys(tmp_path, monkeypatch):
    """The key file's owner may own its directory too, and put a link in the draft's place."""
    file, other = KeyFile(tmp_path / "keys.json"), tmp_path / "other"
    file.save(KEYS)
    os.chown(file.path, 1234, 1234)
    file.save(KEYS)
    assert file.path.stat().st_uid == 1234
    other.touch()

    def swap(_):
        [draft] = tmp_path.glob(".keys.json.*")
        draft.unlink()
        draft.symlink_to(other)

    monkeypatch.setattr(os, "fsync", swap)
    file.save(KEYS)
    assert other.stat().st_uid == 0


def test_the_longest_stun_message_with_a_short_integrity_is_merely_unauthentic():
    body = b"\x80\x22\xff\xf4" + bytes(0xFFF4) + b"\0\x08\0\0"
    message = Message.decode(b"\0\1" + len(body).to_bytes(2) + COOKIE + bytes(12) + body)
    assert not message.verify(b"key")
