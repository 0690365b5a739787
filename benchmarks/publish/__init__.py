"""Making scoreboard/, the results that the project publishes."""
