"""What the extension's one walk over a call needs to know, once for each type and function."""
