"""Slurm: staging ops before a job starts, asking nodes what they are, and running job arrays."""
