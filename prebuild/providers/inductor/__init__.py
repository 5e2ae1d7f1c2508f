"""torch.compile writes its code while a job runs, so it has no ops to prebuild. It can only be lent a compiler."""
