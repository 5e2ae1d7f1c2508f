"""A rank up to the import of its ops. Without torch, 64 of them fit into memory. It starts on a line of input."""

from dsprebuild.hook.activation import loader_for
from dsprebuild.model.selection import OpRequest
from dsprebuild.resolver.resolver import Resolver

input()
hook = loader_for("deepspeed")
assert hook
for op in ("cpu_adam", "cpu_lion"):
    Resolver(hook.settings, hook.node).obtain(OpRequest(op, "cpu"))
