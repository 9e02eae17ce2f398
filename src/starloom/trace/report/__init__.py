"""Shows an explanation: as text, or as one HTML page that needs no other file."""
