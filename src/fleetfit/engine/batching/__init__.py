"""Who is in a replica's next step, and what its end means for each of them."""
