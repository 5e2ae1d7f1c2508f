"""The warm path: loading what a node already has, with no lock, network, subprocess or write."""
