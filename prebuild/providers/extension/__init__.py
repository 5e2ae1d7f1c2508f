"""This package serves whatever a job hands to `torch.utils.cpp_extension.load` or `load_inline`.

Every process that imports that module of torch's imports this one and `patch`, so neither imports anything heavy.
"""
