"""A fleet: several environments on several types of node, built and checked as one matrix."""
