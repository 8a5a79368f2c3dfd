"""The only code that imports SGLang. It is written for the newest release."""

from .releases import adapt

PREDATES_SPEC = adapt()
