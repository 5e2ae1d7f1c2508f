"""The cache: its layout, the three homes that can hold it, and reading and publishing."""
