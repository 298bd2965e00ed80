"""`python -m interop.peers [NAME...]` builds peers ahead of a run, and says which are missing."""

import sys

from interop.missing import Missing
from interop.peers.stacks import REAL

if __name__ == "__main__":
    missing = set(sys.argv[1:]) - {stack.name for stack in REAL}
    for stack in REAL:
        if stack.name in sys.argv[1:] or len(sys.argv) == 1:
            try:
                stack.prepare()
                print(f"{stack.name}: ready")
            except Missing as error:
                missing.add(stack.name)
                print(f"{stack.name}: {error}")
    sys.exit(f"Missing: {', '.join(sorted(missing))}" if missing else 0)
