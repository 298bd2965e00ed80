"""Bridges to other libraries. Each needs its extra, and nothing else in `warp` imports them."""
