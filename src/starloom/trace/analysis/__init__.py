"""Measures a run, and finds why it took as long as it did."""
