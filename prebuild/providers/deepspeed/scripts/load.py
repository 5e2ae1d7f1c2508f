"""Loads ops through DeepSpeed's own builders, with the environment's hook and settings, as a job does."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any, Dict

Json = Dict[str, Any]


def load_all(request: Json) -> Json:
    capture = runpy.run_path(str(Path(__file__).with_name("capture.py")))
    del os.environ["DSPREBUILD_DISABLE"]  # Every script starts with the hook off, and it reads this only later.
    importlib.import_module("torch")
    capture["import_builders_alone"](request["deepspeed"], request["accelerator"])
    classes = capture["builder_classes"]()
    os.environ["DS_ACCELERATOR"] = request["wanted_accelerator"]  # An old release has chosen by now; the hook has not.
    answer: Json = {"loaded": {}, "errors": {}}
    for op in request["ops"]:
        try:
            module = classes[op]().load()
        except Exception as error:
            answer["errors"][op] = str(error) or type(error).__name__
        else:
            answer["loaded"][op] = module.__file__
    return answer


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(load_all(json.load(sys.stdin))))
