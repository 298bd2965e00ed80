"""The relay: it routes a first packet by the hint in its ufrag, and the rest by a flow table."""
