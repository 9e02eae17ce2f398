def start(most_spares: int, earlier: object | None, /) -> object | None:
    """Recycle NumPy's large blocks in this context. None if it has an allocator of its own.

    It takes over the spares that an earlier, stopped recycler has kept.
    """

def stop(started: object, kept_bytes: int, /) -> bool:
    """Whether it has kept any spares."""

def release(stopped: object, /) -> None: ...
