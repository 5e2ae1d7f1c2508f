"""How each trainer's file says what DeepSpeed does. A reader returns None for a table of another kind."""

from __future__ import annotations

import re
from typing import Any, Callable, Dict, Union

from .ops import AUTO, OWN_KEYS, value_at

Table = Dict[str, Any]
# A trainer either names the file of a DeepSpeed configuration, or gives what amounts to one.
Reader = Callable[[Table], Union[str, Table, None]]

ACCELERATE_KEYS = ("zero_stage", "offload_optimizer_device", "offload_param_device")  # They are flags too.
_LIGHTNING_PRESET = re.compile(r"deepspeed(?:_stage_[123](?P<offload>_offload(?P<nvme>_nvme)?)?)?")
SWIFT_PRESET = re.compile(r"zero[0-3]|zero[23](?P<offload>_offload)")  # ms-swift has these configurations built in.
_ARCTIC_OPTIMIZERS = {f"{op}{kind}": op for op in ("fused_adam", "cpu_adam") for kind in ("", "_moe")}
_OPTIMIZER_CLASSES = {
    "DeepSpeedCPUAdam": "cpu_adam",
    "DeepSpeedCPUAdagrad": "cpu_adagrad",
    "DeepSpeedCPULion": "cpu_lion",
    "FusedAdam": "fused_adam",
    "FusedLamb": "fused_lamb",
    "FusedLion": "fused_lion",
}

_NEOX_KEYS = {"num_layers", "hidden_size", "num_attention_heads", "pipe_parallel_size", "model_parallel_size"}
# GPT-NeoX makes these optimizers itself. It takes DeepSpeed's FusedAdam where apex is absent, and its test for
# `cpu_torch_adam` never succeeds, so that name gets DeepSpeed's class too.
_NEOX_OPTIMIZERS = {
    "adam": {"fused_adam"},
    "cpu_adam": {"cpu_adam"},
    "cpu_torch_adam": {"cpu_adam"},
    "sm3": set(),
    "madgrad_wd": set(),
    "sgd": set(),
}


def _hugging_face(table: Table) -> str | Table | None:
    """Read the key `deepspeed`, which transformers' Trainer, TRL, LLaMA-Factory, axolotl and ms-swift have."""
    value = table.get("deepspeed")
    if isinstance(value, str) and (preset := SWIFT_PRESET.fullmatch(value)):
        return _offloading("cpu" if preset["offload"] else None, None)
    return value if value and isinstance(value, (str, dict)) else None


def _accelerate(table: Table) -> str | Table | None:
    options = table.get("deepspeed_config")
    if str(table.get("distributed_type", "DEEPSPEED")).upper() != "DEEPSPEED":
        return None
    if not isinstance(options, dict):
        return options if options and isinstance(options, str) else None
    if (file := options.get("deepspeed_config_file")) not in (None, "", "none"):
        return str(file)
    if options.keys() & ACCELERATE_KEYS:
        return _offloading(options.get("offload_optimizer_device"), options.get("offload_param_device"))
    return options


def _lightning(table: Table) -> str | Table | None:
    strategy = table.get("strategy")
    if isinstance(strategy, str) and (preset := _LIGHTNING_PRESET.fullmatch(strategy.lower())):
        return _offloading("nvme" if preset["nvme"] else "cpu" if preset["offload"] else None, None)
    if not _class_of(strategy).endswith("DeepSpeedStrategy"):
        return None
    arguments = value_at(strategy, "init_args") or strategy
    if (config := value_at(arguments, "config")) and isinstance(config, (str, dict)):
        return config

    def device(switch: str, place: str) -> object:
        is_on = value_at(arguments, switch)
        return AUTO if isinstance(is_on, str) else is_on and (value_at(arguments, place) or "cpu")

    return _offloading(
        device("offload_optimizer", "offload_optimizer_device"), device("offload_parameters", "offload_params_device")
    )


READERS: tuple[Reader, ...] = (_hugging_face, _accelerate, _lightning)


def _offloading(optimizer: object, parameters: object) -> Table:
    """Return a DeepSpeed configuration that offloads to these devices."""
    return {"zero_optimization": {"offload_optimizer": {"device": optimizer}, "offload_param": {"device": parameters}}}


def _class_of(value: object) -> str:
    """Return the class that a table describes. Lightning's command line and Hydra each have a key for it."""
    name = value_at(value, "class_path") or value_at(value, "_target_") or value
    return name if isinstance(name, str) else ""


def ops_of_optimizer_class(table: Table) -> set[str]:
    """Return the op of the optimizer that this table has the trainer make, if it is one of DeepSpeed's."""
    module, _, name = _class_of(table.get("optimizer")).rpartition(".")
    is_deepspeeds = name in _OPTIMIZER_CLASSES and module.partition(".")[0] in ("", "deepspeed")
    return {_OPTIMIZER_CLASSES[name]} if is_deepspeeds else set()


def is_arctic(table: Table) -> bool:
    """Tell whether this is a job of ArcticTraining, which always uses DeepSpeed and makes the optimizer itself."""
    has_parts = value_at(table, "model.name_or_path") and isinstance(table.get("data"), dict)
    return bool(has_parts and (value_at(table, "data.sources") or table.keys() & {"type", "micro_batch_size"}))


def op_of_arctic_optimizer(table: Table) -> str | None:
    """Return the op of ArcticTraining's optimizer, or None if the job's own code brings one."""
    return _ARCTIC_OPTIMIZERS.get(str(value_at(table, "optimizer.type") or "fused_adam"))


def in_neox_spelling(table: Table) -> Table | None:
    """Return the table with underscores in its keys, as GPT-NeoX reads it, or None if it is not GPT-NeoX's."""
    table = {str(key).replace("-", "_"): value for key, value in table.items()}
    is_neox = len(table.keys() & _NEOX_KEYS) > 1 and table.keys() & OWN_KEYS
    extra = table.get("deepspeed_extra_args")
    return {**table, **(extra if isinstance(extra, dict) else {})} if is_neox else None


def ops_of_neox_optimizer(table: Table) -> set[str] | None:
    """Return the ops of the optimizer that GPT-NeoX makes, or None if it leaves that name to DeepSpeed."""
    name = value_at(table, "optimizer.type") or table.get("optimizer_type") or "adam"
    return _NEOX_OPTIMIZERS.get(str(name).lower())
