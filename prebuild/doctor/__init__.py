"""Diagnosis of this node and of a failed job's log."""
