import signal

# What the kernel's limits and other programs send. A fault in the cache ends a process in other ways.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU, signal.SIGXFSZ)
NOT_EMULATED = "a kernel cannot be emulated"
REFUSED_LAUNCH = "support for their launch"  # as a feature that an SGLang lacks


class CannotCheck(Exception):
    """No verdict is possible. The message gives the cause and the next step."""

    def __init__(self, message: str, see_log: bool = False) -> None:
        super().__init__(message)
        self.see_log = see_log  # what the target's process printed says more, as a compiler's message does


class CannotWrite(CannotCheck):
    """A result cannot be delivered, so whatever was found does not count as told."""


class NotOffered(Exception):
    """The case needs a feature that an older SGLang does not have. The message names it."""


def cause_of_death(exit_code: int) -> str:
    """Of a process that ran SGLang, if SGLang can be blamed for it."""
    cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    if -exit_code in _FROM_OUTSIDE:
        raise CannotCheck(
            f"a worker was ended from outside with {cause}, as when the machine runs out of memory or meets a ulimit. "
            "Free some memory, raise the limit or lower --jobs."
        )
    return cause


class NoKernel(BaseException):
    """A kernel does not build, or is not installed. SGLang would catch an Exception, and fall back to another."""

    def told(self, device: str) -> str:
        return f"{NOT_EMULATED if device == 'emulated' else 'a CUDA kernel is missing'}: {self}."
