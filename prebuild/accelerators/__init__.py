"""The accelerators that ops are built for."""
