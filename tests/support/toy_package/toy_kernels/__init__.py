from ._native import facts, scale

__all__ = ["facts", "scale"]
