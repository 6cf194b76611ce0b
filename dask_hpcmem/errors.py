"""The roots of our errors and warnings. Each part derives its own from these."""

import warnings


class HpcMemError(Exception):
    """Something went wrong; the message names the cause and what to try."""


class BadOption(HpcMemError, ValueError, TypeError):
    """An argument or a setting asks for what cannot be done."""


class HpcMemWarning(UserWarning):
    """Something went wrong, and the work carries on."""


def tell(source: str, message: str) -> None:
    """Warn of something that happened in the background.

    No line of the user's code is to blame, so the warning names ``source`` and quotes no code.
    """
    try:
        warnings.warn_explicit(message, HpcMemWarning, source, 0)
    except HpcMemWarning as warning:  # the user has made warnings errors; nobody could catch it
        warnings.showwarning(warning, HpcMemWarning, source, 0)
