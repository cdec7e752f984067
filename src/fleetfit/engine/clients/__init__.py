"""The other side of the fleet: who sends what when, waits how long, and tries again."""
