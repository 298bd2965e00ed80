import re

import pytest
from typer.testing import CliRunner

from interop.cli.demo import app


def demo(columns="80", **options):
    runner = CliRunner(env={"COLUMNS": columns}, **options)
    result = runner.invoke(app, [], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_each_optimisation_saves_one_of_six_round_trips():
    rows = re.findall(r"^(\S.*?) +([\d,]+) ms +(\S+) +([\d.]*) +█", demo(), re.MULTILINE)
    assert rows == [
        ("Ordinary WebRTC", "1,200", "6.0", ""),
        ("+ DTLS 1.3", "1,000", "5.0", "1.0"),
        ("+ SPED", "800", "4.0", "1.0"),
        ("+ SNAP", "600", "3.0", "1.0"),
        ("+ pre-negotiated channel = WARP", "400", "2.0", "1.0"),
        ("+ Instant Connect", "200", "1.0", "1.0"),
    ]


def test_the_ladder_has_data_one_round_trip_after_the_first_packet():
    text = demo()
    assert re.search(r"^ *0\.0 +0\.0 .*Binding request \+ ClientHello", text, re.MULTILINE)
    assert re.search(r"^ *200\.0 +1\.0 .*◀.* DATA ", text, re.MULTILINE)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("columns", ["45", "80"])
@pytest.mark.parametrize("charset", ["ascii", "cp1252"])
def test_a_terminal_without_unicode(charset, columns):
    assert "######" in demo(columns, charset=charset)
