"""From a scenario's names and open settings to the specs that the engine takes."""
