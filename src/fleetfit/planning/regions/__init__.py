"""`fleetfit regions`: which GPUs to rent where, hour by hour, for demand in several regions.

Simulation gives what a pool of each GPU type can carry (`capacity`). With the regions' demand and offers (`market`),
that makes an integer programme (`placement`). Its answer is replayed, and repaired until every replay holds (`plan`).
"""
