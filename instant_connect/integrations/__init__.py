"""Instant Connect under other frameworks. Each module needs the extra of its name."""
