"""Getting an op that a node lacks from the cache into its store."""
