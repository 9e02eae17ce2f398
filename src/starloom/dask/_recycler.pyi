def start(most_spares: int, /) -> object | None:
    """Recycle NumPy's large blocks in this context. None if it has an allocator of its own."""

def stop(started: object, /) -> None: ...
