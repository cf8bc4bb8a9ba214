"""Errors meant for users: each says what was seen, and what to do next."""


class InferenceOSError(Exception):
    """The job could not be done."""

    exit_status = 1


class BadInput(InferenceOSError):
    """An option or a file that the user gave cannot be used."""

    exit_status = 2


class Unsupported(BadInput):
    """An engine build does not support a setting."""


class EngineFailure(InferenceOSError):
    """An engine failed to load, crashed, hung, or did not apply a setting."""


class TooSlow(EngineFailure):
    """An engine did not answer in the time that it was given."""


class Refused(EngineFailure):
    """An engine is running, but rejected a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class PromptTooLong(Refused):
    """An engine refused a prompt that does not fit in its context."""


class RetryableLoadFailure(EngineFailure):
    """A load failed in a way that a second try usually cures."""
