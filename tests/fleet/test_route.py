import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instant_connect.tickets.route import HINT_LENGTH, Route, add_hint, read_hint

KEY = bytes(range(32))
ICE_CHARS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


@given(st.integers(0, 255), st.integers(0, 65535), st.text(ICE_CHARS, max_size=184))
def test_a_hint_is_a_fixed_prefix_that_reads_back(cluster, transceiver, rest):
    ufrag = add_hint(KEY, Route(cluster, transceiver), rest)
    assert re.fullmatch("[A-Za-z0-9+/]+", ufrag)
    assert ufrag[HINT_LENGTH:] == rest
    assert read_hint([b"newer", KEY], ufrag) == Route(cluster, transceiver)
    assert read_hint([b"another"], ufrag) is None


def test_no_character_can_be_changed_added_or_removed():
    ufrag = add_hint(KEY, Route(3, 700), "abcdEFGH")
    changed = {ufrag[:i] + c + ufrag[i + 1 :] for i in range(len(ufrag) + 1) for c in ICE_CHARS}
    cut = {ufrag[:i] for i in range(len(ufrag))}
    assert [u for u in changed | cut if read_hint([KEY], u)] == [ufrag]


@given(st.text(st.characters()))
def test_other_text_is_no_hint(text):
    assert read_hint([KEY], text) is None
    assert read_hint([KEY], add_hint(KEY, Route(), "x")[:HINT_LENGTH] + "y" + text) is None


@pytest.mark.parametrize("numbers", [(-1, 0), (256, 0), (0, 65536)])
def test_numbers_out_of_range_are_refused(numbers):
    with pytest.raises(ValueError, match="must be from 0 to"):
        Route(*numbers)
