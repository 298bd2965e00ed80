"""`python -m warp.cli` is the `warp` command."""

from warp.cli import main

main()
