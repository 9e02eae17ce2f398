"""The extension that gives energy and counters for a runtime's tasks."""
