"""The script here is copied into a bundle. It runs where nothing of ours is installed."""
