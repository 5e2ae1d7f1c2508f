import base64
import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsprebuild.errors import UsageError
from dsprebuild.providers.deepspeed.config import ops_in_config
from dsprebuild.providers.deepspeed.config.ops import ops_of
from dsprebuild.providers.deepspeed.config.reading import read_document


def config(optimizer=None, device=None, **zero):
    zero |= {"offload_optimizer": {"device": device}} if device else {}
    return {"zero_optimization": {"stage": 2, **zero}} | ({"optimizer": {"type": optimizer}} if optimizer else {})


@pytest.mark.parametrize(
    ("table", "ops"),
    [
        (config("AdamW"), "fused_adam"),
        (config("adam", "cpu"), "cpu_adam"),
        (config("Adam", "none"), "fused_adam"),
        (config("Adam", cpu_offload=True), "cpu_adam"),
        (config("Adam", "nvme"), "async_io cpu_adam"),
        (config("Adam", "auto"), "async_io cpu_adam fused_adam"),
        (config("Lion", "cpu", reflow={}), "cpu_lion reflow_cpu_lion"),
        (config("Lamb"), "fused_lamb"),
        (config("Adagrad"), ""),
        (config("SGD"), ""),
        (config("auto"), "fused_adam fused_lamb fused_lion"),
        (config(None, "cpu"), "cpu_adam"),
        (config(offload_param={"device": "nvme"}, zero_quantized_weights=True), "async_io quantizer"),
        ({"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}, ""),
        ({"optimizer": {"type": "Adam", "params": {"torch_adam": "auto"}}, "zero_optimization": True}, "fused_adam"),
        ({"aio": {"use_gds": True}, "hybrid_engine": {"enabled": False}}, "gds"),
    ],
)
def test_ops_of_a_configuration(table, ops):
    assert ops_of(table, "0.20.3") == set(ops.split())


def test_it_is_read_as_deepspeed_reads_it(tmp_path):
    file = tmp_path / "ds.json"
    file.write_bytes(b'\xef\xbb\xbf{\r\n // ours\r\n optimizer: {"type": "Adam",},\r\n}')
    assert read_document(str(file)).table == {"optimizer": {"type": "Adam"}}
    assert read_document(base64.urlsafe_b64encode(json.dumps(config()).encode()).decode()).table == config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "twice"),
        ('{\n"a": [1}', "line 2"),
        ('{"name": "x"}', "must hold an object"),
        ("compute_environment: LOCAL_MACHINE\n", "nor a trainer's file that turns DeepSpeed on"),
        ('{"train_batch_size": 8, "optimizer": "Adam"}', "needs an object as optimizer"),
        ("zero_optimization:\n  stage: 2\n", "end its name in .yaml"),
        ('{"optimizer": {"type": "DeepSpeedCPUAdam"}}', "has no optimizer 'DeepSpeedCPUAdam'"),
        (json.dumps(config("adamw_torch", "cpu")), "has no optimizer 'adamw_torch'"),
        ("[1]", "must hold an object"),
        ("", "must hold an object"),
        pytest.param('{"a":\n' * 10**4, "nested too deeply", id="deep"),
        pytest.param("a: t" + "#" * 900_000, "a line of over 32,768 characters", id="long"),
    ],
)
def test_a_bad_configuration_is_refused(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        ops_in_config(str(tmp_path / "ds.json"), "0.20.3")


def ops_in(folder, text, name="job.yaml"):
    (folder / name).write_text(text)
    return " ".join(sorted(ops_in_config(str(folder / name), "0.20.3")))


STRATEGY = "trainer:\n  strategy:\n    class_path: lightning.pytorch.strategies.DeepSpeedStrategy\n    init_args: "
ARCTIC = "model: {name_or_path: a/b, type: liger}\ndata: {sources: [c/d], max_length: 8k}\n"
NEOX = '{"pipe-parallel-size": 1, "num-layers": 2, "zero_optimization": {"stage": 0}, %s}'


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        # These are in the shapes of axolotl, TRL and their like.
        ("datasets:\n  - path: a/b\n    type: alpaca\noptimizer: adamw_torch\ndeepspeed: zero/lion.json\n", "cpu_lion"),
        ("training_args:\n  bf16: yes\n  deepspeed: ./zero/lion.json  # ZeRO 2\n", "cpu_lion"),
        ("deepspeed:\n  zero_optimization: {stage: 1}\n  optimizer: {type: AdamW}\n", "fused_adam"),
        ("model: !include model.yaml\nbase: &base {deepspeed: zero/lion.json}\n<<: *base\n", "cpu_lion"),
        ("train_micro_batch_size_per_gpu: 1\ndeepspeed: zero/lion.json\n", "cpu_lion"),
        # These are accelerate's.
        ("deepspeed_config: {zero_stage: 3, offload_optimizer_device: none, offload_param_device: nvme}", "async_io"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config:\n  offload_optimizer_device: 'nvme'\n", "async_io cpu_adam"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: zero/lion.json\n", "cpu_lion"),
        ("deepspeed_config:\n  zero_stage: 2\n", ""),
        # These are Lightning's.
        ("trainer: {strategy: deepspeed_stage_2}", ""),
        ("fit:\n  trainer:\n    strategy: deepspeed_stage_3_offload_nvme\n", "async_io cpu_adam"),
        ("trainer: {strategy: deepspeed}\noptimizer: {class_path: deepspeed.ops.adam.FusedAdam}", "fused_adam"),
        ("trainer: {strategy: deepspeed}\noptimizer: {class_path: apex.optimizers.FusedAdam}", ""),
        (STRATEGY + "{stage: 2, offload_optimizer: true, config: null}", "cpu_adam"),
        (STRATEGY + "{offload_optimizer: false, offload_optimizer_device: cpu}", ""),
        (STRATEGY + "{offload_optimizer: '${offload}'}", "async_io cpu_adam"),
        (STRATEGY + "{config: zero/lion.json}", "cpu_lion"),
        (
            "strategy:\n  _target_: pl.DeepSpeedStrategy\n  offload_parameters: on\n  offload_params_device: nvme",
            "async_io",
        ),
        # These are ms-swift's.
        ("model: a/b\ndeepspeed: zero2_offload", "cpu_adam"),
        ("model: a/b\ndeepspeed: zero0", ""),
        # These are ArcticTraining's.
        (ARCTIC, "fused_adam"),
        (ARCTIC + "deepspeed: {steps_per_print: 1}\noptimizer: {type: fused_adam_moe}", "fused_adam"),
        (ARCTIC + "optimizer: {type: cpu_adam_moe}", "cpu_adam"),
        (ARCTIC + f"optimizer: {{type: cpu_adam}}\ndeepspeed: {config(device='nvme')}", "async_io cpu_adam"),
        # These are GPT-NeoX's.
        (NEOX % '"optimizer": {"type": "cpu_ADAM"}, "deepspeed": true', "cpu_adam"),
        (NEOX % '"optimizer": {"type": "sm3"}', ""),
        (NEOX % '"seed": 1', "fused_adam"),
        # These are DeepSpeed's own.
        ("zero_optimization:\n  offload_optimizer:\n    device: cpu\noptimizer:\n  type: Adagrad\n", "cpu_adagrad"),
        ('{\n // This is Hjson.\n "optimizer": {"type": "Lamb"}\n "train_batch_size": 2\n}', "fused_lamb"),
    ],
)
def test_ops_of_a_trainers_file(tmp_path, text, ops):
    """The job would start in `tmp_path`, which is neither the current folder nor the file's."""
    for folder in ("zero", "recipes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "zero/lion.json").write_text(json.dumps(config("Lion", "cpu")))
    assert ops_in(tmp_path / "recipes", text) == ops


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "OneBitAdam", "ZEROONEADAM"])
def test_an_optimizer_that_needs_no_op_is_valid(tmp_path, name):
    assert ops_in(tmp_path, json.dumps(config(name)), "ds.json") == ""


def test_yaml_is_known_without_its_suffix(tmp_path):
    assert ops_in(tmp_path, "trainer:\n  strategy: deepspeed_stage_1_offload\n", "job") == "cpu_adam"


MULTIPLYING = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf16: true\ntrain_batch_size: 4\noptimizer: adamw\ndeepspeed:\n", "turns DeepSpeed on"),
        ("trainer: {strategy: ddp}", "turns DeepSpeed on"),
        ("distributed_type: FSDP\ndeepspeed_config: {zero_stage: 2}", "turns DeepSpeed on"),
        ("deepspeed: {stage: 2, offload: true}", "turns DeepSpeed on"),
        ("zero_optimization: !include zero.yaml", "needs an object as zero_optimization"),
        ("deepspeed: zero4_offload", "'zero4_offload', which is not a file here"),
        (ARCTIC + "optimizer: {type: my_muon}", "an optimizer of its own"),
        ("deepspeed: job.yaml", "a chain of over 4 files"),
        ("a: 1\nb: [2\n", "line 3, is not valid YAML"),
        ("a: !!int x", "is not valid YAML"),
        ("a: &a [*a]", "over 100,000 values"),
        pytest.param(MULTIPLYING, "over 100,000 values", id="aliases"),
        pytest.param("- " * 1000, "over 64 levels", id="deep"),
        pytest.param("a: 1\n" * 60_000, "over 262,144 characters", id="long"),
    ],
)
def test_yaml_that_is_not_understood_is_refused_with_a_next_step(tmp_path, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        ops_in(tmp_path, text)
    assert refusal.value.fix


def test_a_tag_runs_nothing(tmp_path):
    text = f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']\nstrategy: deepspeed_stage_2_offload"
    assert ops_in(tmp_path, text) == "cpu_adam"
    assert not (tmp_path / "made").exists()


WORDS = st.sampled_from(
    [
        *("deepspeed", "deepspeed_config", "deepspeed_config_file", "zero_stage", "strategy", "init_args", "config"),
        *("class_path", "DeepSpeedStrategy", "optimizer", "type", "zero_optimization", "offload_optimizer", "device"),
        *("num_layers", "hidden_size", "cpu", "Adam", "\0", "~nobody-at-all", "x" * 300, 1, None, True),
    ]
)
VALUES = st.recursive(WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner), max_leaves=12)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(WORDS, VALUES, max_size=4))
def test_any_yaml_gives_ops_or_a_refusal(tmp_path, table):
    try:
        assert set(ops_in(tmp_path, yaml.safe_dump(table)).split()) <= {"async_io", "cpu_adam", "fused_adam"}
    except UsageError as error:
        assert error.fix
