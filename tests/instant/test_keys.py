import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from instant_connect.cli.keys import app
from instant_connect.tickets import keys as module
from instant_connect.tickets.keys import MAX_LIFETIME, KeyFile, KeyFileError, Keys
from tests.instant.samples import KEYS, NOW


@pytest.fixture
def file(tmp_path):
    return KeyFile(tmp_path / "keys.json")


def test_a_missing_file_is_made_private_and_read_back(file):
    previous = os.umask(0)
    try:
        made = file.load_or_create(NOW)
    finally:
        os.umask(previous)
    assert file.path.stat().st_mode & 0o777 == 0o600
    assert list(file.path.parent.iterdir()) == [file.path]
    again = KeyFile(file.path).load_or_create(NOW + 1)
    assert again == made
    assert again.current.certificate.der == made.current.certificate.der


def test_servers_that_start_together_agree(file):
    with ThreadPoolExecutor(8) as pool:
        rings = list(pool.map(lambda _: KeyFile(file.path).load_or_create(NOW), range(8)))
    assert len({ring.current.secret for ring in rings}) == 1


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    before = file.load_or_create(NOW)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KeyFileError, match="No space left"):
        file.save(before.rotated(NOW))
    assert file.load() == before
    assert list(file.path.parent.iterdir()) == [file.path]


def test_saving_follows_a_link(file, tmp_path):
    file.save(KEYS)
    (link := tmp_path / "link").symlink_to(file.path)
    KeyFile(link).save(KEYS.rotated(NOW))
    assert link.is_symlink()
    assert len(file.load().tickets) == 2


def test_a_retired_key_stays_until_its_tickets_must_have_expired():
    retired = NOW + 10 * MAX_LIFETIME
    second = KEYS.rotated(retired)
    assert second.current.certificate.der != KEYS.current.certificate.der
    assert second.route_keys == KEYS.route_keys
    assert KEYS.current in second.rotated(retired + MAX_LIFETIME).tickets
    assert second.rotated(retired + MAX_LIFETIME + 1).tickets[1:] == (second.current,)
    assert len(second.rotated(retired, revoke=True).tickets) == 1


def test_rotation_never_drops_a_live_key_or_repeats_an_id(monkeypatch):
    monkeypatch.setattr(module, "MAX_KEYS", 3)
    ring = Keys.generate(NOW, bytes).rotated(NOW, bytes).rotated(NOW, bytes)
    assert [key.id for key in ring.tickets] == [2, 1, 0]
    with pytest.raises(KeyFileError, match="live tickets"):
        ring.rotated(NOW)


def test_a_change_is_noticed_and_a_bad_one_reported_once(file):
    ring = file.load_or_create(NOW)
    assert file.reload() is None
    for damage in (lambda: file.path.write_text("{"), file.path.unlink):
        damage()
        with pytest.raises(KeyFileError):
            file.reload()
        assert file.reload() is None
    KeyFile(file.path).save(rotated := ring.rotated(NOW))
    assert file.reload() == rotated


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editor_may_save_it_its_own_way(encoding):
    text = "\n" + KEYS.encode().decode().replace("\n", "\r\n")
    assert Keys.decode(text.encode(encoding)) == KEYS


def edited(**changes):
    document = json.loads(KEYS.encode())
    for name, value in changes.items():
        (document if name in document else document["ticket_keys"][0])[name] = value
    return json.dumps(document).encode()


BAD_FILES = {
    "empty": b" \n",
    "not JSON: line 2": b"{\nkeys",
    "not JSON text": b"[" * 100_000,
    "larger than": b" " * (module.MAX_FILE_SIZE + 1),
    '"version" is missing': b"[]",
    "version 2": edited(version=2),
    '"ticket_keys" must list': edited(ticket_keys=[]),
    "same id": edited(ticket_keys=json.loads(KEYS.encode())["ticket_keys"] * 2),
    "route key must be 32 bytes": edited(route_keys=[7]),
    "secret of key": edited(secret="c2hvcnQ="),
    '"id" must be': edited(id=65536),
    "not a Unix time": edited(created=-1),
    "certificate in PEM": edited(certificate="-----BEGIN"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_explained_and_left_alone(file, cause):
    file.path.write_bytes(BAD_FILES[cause])
    with pytest.raises(KeyFileError, match=cause):
        file.load_or_create(NOW)
    assert file.path.read_bytes() == BAD_FILES[cause]


def test_the_command_creates_rotates_and_prints_no_secret(file):
    def keys(command, *options):
        return CliRunner().invoke(app, [command, str(file.path), *options])

    assert keys("rotate").exit_code == 2
    assert keys("create").exit_code == 0
    first = file.load()
    assert keys("create").exit_code == 2
    report = json.loads(keys("rotate", "--route", "--json").stdout)
    assert [key["state"] for key in report["ticket_keys"]] == ["current", "retired"]
    assert file.load().route_keys[1:] == first.route_keys
    stored = json.loads(file.path.read_text())
    assert keys("route-keys").stdout.split() == stored["route_keys"]
    shown = keys("show").stdout + repr(file.load())
    assert str(first.current.certificate.fingerprint()) in shown
    assert stored["ticket_keys"][0]["secret"] not in shown
    assert repr(first.current.secret) not in shown
