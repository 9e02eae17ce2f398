"""What the extension needs to know as it walks over a call's arguments and variables.

The walk is `Opener`, in native/python/arguments. It asks `rules` once for each type and `code` once
for each function, through `runtime.hooks`, and caches the answers. What it finds is a description,
which Python reads as `nodes`.
"""
