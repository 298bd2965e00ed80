from pathlib import Path

CASES = ["handshake"]
DIRECTORY = Path("pcaps")
