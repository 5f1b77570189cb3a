"""The errors that the package raises on purpose. Each message names its cause in one line."""


class UQKernelsError(Exception):
    """The base of the errors below."""


class InputError(UQKernelsError, ValueError):
    """An argument, a file or a sequence of calls is wrong."""


class UnsupportedError(UQKernelsError, NotImplementedError):
    """The request is well formed, but we cannot compute it correctly."""


class InputWarning(UserWarning):
    """A file was read, but perhaps not as its author meant."""
