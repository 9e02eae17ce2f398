"""`check=True`. Nothing here is imported, and nothing is done for any task, without it.

`router` takes each call and runs its body under these checks:

- `caller_changes`: the program changed something before it had that back.
- `stray_writes`: a body wrote to memory that it did not declare.
- `outputs`, `reductions` and `implementations`: a body misused an `Out` or a `Reduce` array, or
  disagrees with another implementation. These run it again, by way of `reruns`.
"""
