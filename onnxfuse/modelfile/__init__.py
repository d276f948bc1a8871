"""Models to and from files, with nothing lost and no weight held in memory more than once."""
