"""Writers for other tools. The `files` of each format's module is a `Writer`."""
