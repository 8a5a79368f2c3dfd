"""The only code that imports SGLang. It is written for the newest release, and asks `release` how others differ."""

from .binding import imports, renames
from .releases import release_of_target

# Before any other module here, since they import names that may have moved, or that an older SGLang must be lent.
imports.install()
renames.apply_declared()
release = release_of_target()
