"""The HTTP names that Instant Connect's clients and servers share."""

SDP = "application/sdp"
TICKET = "Instant-Ticket"
"""On an ordinary offer: the ticket that it races, as `ufrag:client ufrag:password`."""
TICKET_STATUS = "Instant-Ticket-Status"
"""On its answer: `racing`, or why the ticket is of no use."""
TICKET_LIFETIME = "Instant-Ticket-Lifetime"
"""On a ticket: the seconds for which it is good. The client needs no clock like the server's."""
