"""The worker builds what nodes have missed. It takes their reports as data, and builds only where its admin allows."""
