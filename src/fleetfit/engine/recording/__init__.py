"""What a run writes down. None of it bears on what the run does."""
