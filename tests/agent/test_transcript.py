"""The rules of the two views, for any model."""

import random

from instant_connect.agent import Utterance
from instant_connect.agent.cascade.stages import spread
from instant_connect.agent.summary import quote_facts
from instant_connect.agent.transcript import Transcript


def words(speaker, text, start, end, done=True):
    return Utterance(speaker, start, spread(text, start, end), done)


def play(*utterances):
    transcript, changes = Transcript(), []
    for utterance in utterances:
        transcript.put(utterance)
        changes += transcript.changes(utterance.end)
    return changes + transcript.changes(1e9)


def record(changes):
    return [(message.speaker, message.text) for message in changes if message.final]


def test_a_reply_stays_whole_under_an_interjection_and_an_acknowledgement():
    changes = play(
        words("assistant", "It is", 0, 1, done=False),
        words("user", "Uh-huh.", 1, 1.4),
        words("user", "No, on Friday", 2, 3),
        words("assistant", "It is on Monday", 0, 4),
    )
    assert record(changes) == [("assistant", "It is on Monday"), ("user", "No, on Friday")]
    assert not any("huh" in message.text for message in changes)


def test_a_yes_that_outlasts_the_question_is_an_answer():
    question = "assistant", "Shall I?"
    changes = play(
        words(*question, 0, 1, False), words("user", "Yes.", 0.9, 1.3), words(*question, 0, 1)
    )
    assert record(changes) == [question, ("user", "Yes.")]


def test_a_provisional_message_can_change_its_speaker():
    changes = play(
        words("user", "the", 0, 1, False), words("user", "", 0, 1), words("assistant", "Hi", 2, 3)
    )
    assert [(m.id, m.text, m.final) for m in changes] == [
        (0, "the", False),
        (0, "", False),
        (0, "Hi", True),
    ]


def test_however_they_overlap_each_word_is_final_once_and_stays_so():
    for seed in range(100):
        chance, steps, expected = random.Random(seed), [], []
        for speaker in "user", "assistant":
            time = 0
            for turn in range(6):
                start = time = time + chance.uniform(0.1, 3)
                said = [f"{speaker}{turn}.{n}" for n in range(chance.randint(1, 4))]
                expected += said
                for n in range(1, len(said) + 1):
                    time += 0.3
                    steps.append(words(speaker, " ".join(said[:n]), start, time, n == len(said)))
        changes = play(*sorted(steps, key=lambda step: step.end))
        assert sorted(" ".join(text for _, text in record(changes)).split()) == sorted(expected)
        settled = 0
        for message in changes:
            assert message.id == settled if message.final else message.id >= settled
            settled += message.final


def test_a_name_outlasts_many_summaries():
    summary = quote_facts("", [("user", "Hello. My name is Margaret. How are you?")], 200)
    for n in range(50):
        summary = quote_facts(summary, [("user", f"I saw Paris {n} times. What is my name?")], 200)
    assert len(summary) <= 200
    assert "Margaret" in summary and "49 times" in summary
