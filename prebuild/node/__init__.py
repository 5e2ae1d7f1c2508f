"""The machine that we run on: its environment, its hardware, its store, and getting ops onto it."""
