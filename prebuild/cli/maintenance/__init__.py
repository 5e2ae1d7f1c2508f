"""These commands look after a cache."""
