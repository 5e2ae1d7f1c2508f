"""A rank up to the import of its ops. Without torch, 64 of them fit into memory. It starts on a line of input."""

from dsprebuild.hook.activation import loader_for
from dsprebuild.model.selection import OpRequest
from dsprebuild.resolver.resolver import Miss, Resolver

input()
hook = loader_for("deepspeed")
assert hook
for op in ("cpu_adam", "cpu_lion"):
    found = Resolver(hook.settings, hook.node).obtain(OpRequest(op, "cpu"))
    assert not isinstance(found, Miss), found
