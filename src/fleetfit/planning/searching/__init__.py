"""Which fleets there are, and the cheapest of them that passes."""
