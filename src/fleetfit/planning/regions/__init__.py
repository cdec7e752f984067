"""The cheapest placement across regions: simulated capacities, an integer programme, then confirming replays."""
