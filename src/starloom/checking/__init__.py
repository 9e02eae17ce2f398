"""`check=True`. Nothing here is imported, and nothing is done for any task, without it."""
