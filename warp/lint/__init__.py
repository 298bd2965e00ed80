"""What an offer and an answer will negotiate, how long set-up will take, and their mistakes."""

from warp.lint.analysis import lint
from warp.lint.report import Finding, Negotiated, Report, Section
from warp.lint.timing import Timing

__all__ = ["Finding", "Negotiated", "Report", "Section", "Timing", "lint"]
