"""The life cycle of a run, and the protocol through which extensions take part in it."""
