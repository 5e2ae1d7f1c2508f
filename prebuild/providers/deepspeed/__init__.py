"""This package holds all that we know about DeepSpeed and its ops."""
