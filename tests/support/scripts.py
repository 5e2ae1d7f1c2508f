"""Starts for the Python programs that tests run in a training environment."""

# DeepSpeed's real builders without the rest of the package, which takes several times longer to import.
BUILDERS_ONLY = """
import importlib.util, sys, types
for name in ("deepspeed", "deepspeed.ops"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
sys.modules["deepspeed"].ops = sys.modules["deepspeed.ops"]
sys.modules["deepspeed.utils"] = None
sys.modules["deepspeed.git_version_info"] = types.SimpleNamespace(installed_ops={}, torch_info={}, accelerator_name="")
"""

# A GPU as torch reports it.
PRETENDED_GPU = """
import os, sys, types, torch
sys.modules["triton"] = None
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_capability = lambda device=0: (8, 0)
torch.cuda.get_device_properties = lambda device=0: types.SimpleNamespace(major=8, minor=0)
"""

# The same, and the program dies if it starts a compiler.
GPU_NODE = f"""{PRETENDED_GPU}
def forbid_compilers(event, arguments):
    if event == "subprocess.Popen" and os.path.basename(str(arguments[0])).endswith(("nvcc", "cc", "++")):
        os._exit(77)
sys.addaudithook(forbid_compilers)
"""
