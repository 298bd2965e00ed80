"""Instant Connect: one UDP packet starts a call on a server that has stored nothing."""
