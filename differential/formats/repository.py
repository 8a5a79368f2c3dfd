"""What a user keeps in their SGLang repository, so that it changes in the same pull request as the code."""

from pathlib import Path

FOLDER = Path(".radixspec")
OVERRIDE = FOLDER / "adapter.py"
NAMES = FOLDER / "names.toml"
RULES = FOLDER / "spec.py"
ACCEPTED = FOLDER / "accepted.json"
CASES = FOLDER / "cases"
