"""`warp sweep`: simulated calls over a grid of settings, with confidence intervals."""
