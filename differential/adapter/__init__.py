"""The only code that imports SGLang. It is written for the newest release, and asks `release` how others differ."""

from .releases import release_of_target

# Before any other module here, since an older SGLang is lent the names that they import.
release = release_of_target()
