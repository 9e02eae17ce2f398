"""Replays a run from its task graph, which is all that several ranks, or StarPU, have in common."""
