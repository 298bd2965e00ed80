"""Tickets, sans-IO: what they say, the keys that seal them, and whether one starts a call."""
