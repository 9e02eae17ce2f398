"""Extensions that record a run: its trace and its sample log."""
