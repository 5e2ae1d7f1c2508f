from pathlib import Path

from torch.utils import cpp_extension

module = cpp_extension.load("stored", [str(Path(__file__).with_name("answer.cpp"))])
print(module.answer, module.__file__)
