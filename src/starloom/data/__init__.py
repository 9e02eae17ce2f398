"""What tasks work on: access modes, opening arguments, and data that the runtime owns."""
