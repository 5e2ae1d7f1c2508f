"""This package compiles code that we don't know as its job would, and observes what goes into it."""
