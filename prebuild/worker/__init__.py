"""The worker builds what nodes have missed. It takes their reports as data, and builds only in its own environments."""
