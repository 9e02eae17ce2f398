"""What changed between two runs, for `starloom trace compare`."""
