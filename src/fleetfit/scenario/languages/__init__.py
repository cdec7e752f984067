"""The small languages that settings are written in."""
