"""Running pip or uv, and preparing the wheels that they install. `fix`, bundles and fleets share this."""
