"""Readers of other tools' traces. Each format's module is a `Reader`."""
