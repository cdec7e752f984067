"""Fleets that change size with the load."""
