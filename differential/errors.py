class CannotCheck(Exception):
    """No verdict is possible. The message gives the cause and the next step."""

    def __init__(self, message: str, see_log: bool = False) -> None:
        super().__init__(message)
        self.see_log = see_log  # what the target's process printed says more, as a compiler's message does


class NotOffered(Exception):
    """The case needs a feature that an older SGLang does not have. The message names it."""
