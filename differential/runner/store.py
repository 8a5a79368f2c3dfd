"""The cache folder, for what is fetched or built once."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from radixspec.differential.errors import CannotCheck


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "radixspec"
    return Path(os.environ.get("RADIXSPEC_CACHE") or default).absolute()


def made_once(name: str, make: Callable[[Path], None]) -> Path:
    """A folder that `make` has filled. It is made where it will stay, since an environment cannot be moved."""
    folder = cache_folder() / name
    complete = folder / ".complete"
    if complete.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                complete.touch()
    except OSError as error:
        raise CannotCheck(f"cannot fill {folder}: {error}. Name another cache folder in RADIXSPEC_CACHE.") from None
    return folder
