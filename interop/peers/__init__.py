"""The stacks of the matrix: `stacks` lists them, and the rest are their ends of the contract.

This module imports nothing, so that a peer can use `serve` on a Python that has no packages.
"""

OURS = "warp"
