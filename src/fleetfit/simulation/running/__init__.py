"""Feeds the engine, and decides when a run has gone on long enough."""
