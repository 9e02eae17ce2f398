class TraceError(ValueError):
    """A trace can't be read, merged or written. The message names the file and the cause."""


class TraceWarning(RuntimeWarning):
    """The trace could not be written in full. The run itself is not affected."""
