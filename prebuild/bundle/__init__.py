"""A bundle is a cache in a folder that can install itself into one environment, with no network."""
