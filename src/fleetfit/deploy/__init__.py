"""The commands that start a planned fleet."""
