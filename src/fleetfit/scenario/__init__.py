"""The frozen description of a run, checked for types and units."""
