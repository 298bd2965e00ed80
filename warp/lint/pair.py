"""The mistakes that show only when an answer is set beside its offer."""

from collections.abc import Iterator

from warp.lint.report import Finding
from warp.lint.side import Side
from warp.negotiation.agreement import (
    RECEIVING,
    SENDING,
    NegotiationError,
    answerer_is_dtls_client,
    check_sections,
    is_controlling,
)
from warp.negotiation.codecs import common
from warp.parameters import DataSection, MediaSection


def check_order(offer: Side, answer: Side | None) -> Iterator[Finding]:
    """Whether these are an offer and an answer at all. If not, the rest would mislead."""
    advice = "Give the offer first, then its answer."
    for side in filter(None, (offer, answer)):
        if (stated := side.description.type) not in (None, side.source):
            message = f"This is marked as an {stated}, and was given as the {side.source}."
            yield side.error("wrong-type", side.session.line, message, advice)
            return
    if answer is None:
        return
    if answer.transport.ice == offer.transport.ice:
        message = "The answer has the offer's own ICE credentials: it is a copy of the offer."
        yield answer.error("same-description", answer.line_of("ice-ufrag"), message, advice)
    elif answer.transport.setup == "actpass" != offer.transport.setup:
        message = "Only the second description has a=setup:actpass, so it looks like the offer."
        yield answer.error("wrong-type", answer.line_of("setup"), message, advice)


def check_fit(offer: Side, answer: Side) -> Iterator[Finding]:
    """The faults that leave nothing to predict."""
    try:
        is_controlling(offer.transport, answer.transport, offerer=True)
    except NegotiationError as error:
        yield _refusal(answer, error, answer.line_of("ice-lite"), "Make one side a full agent.")
    try:
        answerer_is_dtls_client(offer.transport, answer.transport)
    except NegotiationError as error:
        role = "active" if offer.transport.setup == "passive" else "passive"
        yield _refusal(answer, error, answer.line_of("setup"), f"Answer with a=setup:{role}.")
    try:
        check_sections(offer.description, answer.description)
    except NegotiationError as error:
        advice = "Answer every section in the offer's order; reject one with port 0."
        yield _refusal(answer, error, _first_difference(offer, answer), advice)
    if not answer.description.live:
        message, advice = "The answer rejects every section.", "Offer what the answerer supports."
        yield answer.error("all-rejected", answer.tagged.line, message, advice)


def _refusal(side: Side, error: NegotiationError, line: int, advice: str) -> Finding:
    text = str(error)
    return side.error(error.code, line, f"{text[0].upper()}{text[1:]}.", advice)


def _first_difference(offer: Side, answer: Side) -> int:
    offered = [(section.kind, section.mid) for section in offer.description.sections]
    for index, block in enumerate(answer.reading.document.media):
        if offered[index : index + 1] != [(block.kind, block.mid)]:
            break
    return block.line


def check_details(offer: Side, answer: Side) -> Iterator[Finding]:
    if extra := set(answer.description.bundled_mids) - set(offer.description.bundled_mids):
        yield answer.error(
            "bundle-not-offered",
            answer.session.line_of("group"),
            f"The answer bundles mid {min(extra)}, which the offer does not.",
            "Bundle only what the offer's a=group:BUNDLE lists.",
        )
    pairs = zip(offer.description.sections, answer.description.sections, strict=True)
    for offered, answered in pairs:
        line = answer.blocks[answered.mid].line
        if answered.rejected and not offered.rejected:
            message = f"The answer rejects mid {answered.mid} ({answered.kind})."
            advice = (
                "If the call needs it, check that the answerer has this kind and a codec of it."
            )
            yield answer.info("section-rejected", line, message, advice)
        elif offered.rejected and not answered.rejected:
            message = f"The answer accepts mid {answered.mid}, which the offer has rejected."
            yield answer.error("sections-differ", line, message, "Answer it with port 0.")
        elif answered.rejected:
            continue
        elif isinstance(offered, MediaSection) and isinstance(answered, MediaSection):
            yield from _media(offered, answered, answer)
        elif type(offered) is not type(answered) or _form(offered) != _form(answered):
            message = f"The answer has {answered.protocol} for the offer's {offered.protocol}."
            yield answer.warning("protocol-differs", line, message, "Repeat the offer's protocol.")


def _form(section: MediaSection | DataSection) -> int:
    return section.protocol.count("/")


def _media(offered: MediaSection, answered: MediaSection, answer: Side) -> Iterator[Finding]:
    block = answer.blocks[answered.mid]
    if offered.codecs and not common(offered.codecs, answered.codecs):
        yield answer.error(
            "no-common-codec",
            block.line,
            f"Mid {answered.mid} is accepted with none of the offer's codecs.",
            "Answer with one of them, or reject the section with port 0.",
        )
    sends_unasked = answered.direction in SENDING and offered.direction not in RECEIVING
    if sends_unasked or (answered.direction in RECEIVING and offered.direction not in SENDING):
        fitting = {"sendonly": "recvonly", "recvonly": "sendonly"}.get(
            offered.direction, "inactive"
        )
        yield answer.error(
            "direction-conflict",
            block.line_of(answered.direction),
            f"Mid {answered.mid} answers {offered.direction} with {answered.direction}.",
            f"Answer with a={fitting}.",
        )
