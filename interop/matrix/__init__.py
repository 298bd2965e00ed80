"""The interop matrix: each case between each pair of peers, judged from the capture."""
