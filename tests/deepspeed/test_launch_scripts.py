"""`--from-config` finds the configuration that a launch script names, and never runs the script."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsprebuild.errors import UsageError
from dsprebuild.providers.deepspeed.config import ops_in_config

WRITES = """\
DEVICE=cpu
CONFIG="/tmp/ds-${SLURM_JOB_ID}.json"
cat <<EOT > $CONFIG
{
  "train_micro_batch_size_per_gpu": $BATCH,
  "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "${DEVICE}"}}
}
EOT
ARGS=" --deepspeed ${ARGS}"
ARGS=" --deepspeed_config=$CONFIG ${ARGS}"
"""
SCRIPTS = [
    ("torchrun train.py \\\n  --deepspeed \\\n  conf/lion.json \\\n  --bf16", "cpu_lion"),
    ("deepspeed train.py --deepspeed --deepspeed_config conf/lamb.json", "fused_lamb"),
    ("python train.py --deepspeed='conf/lamb.json'; echo done", "fused_lamb"),
    ("# python old.py --deepspeed conf/lion.json\npython new.py --deepspeed conf/lamb.json # the one", "fused_lamb"),
    ('export NAME=lion\nDS="conf/${NAME}.json"\nsrun python train.py --deepspeed "$DS"', "cpu_lion"),
    ("DS=${DS:-conf/lion.json}\npython train.py --deepspeed $DS", "cpu_lion"),
    ("python train.py --deepspeed ${1:-conf/lamb.json}", "fused_lamb"),
    ("if big; then K=lion; else K=lamb; fi\npython t.py --deepspeed conf/$K.json", "cpu_lion fused_lamb"),
    ('CMD="python train.py --deepspeed conf/lion.json"\nsrun bash -c "$CMD"', "cpu_lion"),
    ("ARGS=(\n  --lr 1e-5\n  --deepspeed conf/lion.json)\n", "cpu_lion"),
    ('HERE="$(cd "$(dirname "$0")" && pwd)"\npython t.py --deepspeed $HERE/../conf/lion.json', "cpu_lion"),
    ("cd $SLURM_SUBMIT_DIR/conf\npython ../t.py --deepspeed lion.json", "cpu_lion"),
    ("swift sft --model a/b --deepspeed zero3_offload", "cpu_adam"),
    ("accelerate launch --config_file conf/plain.yaml -m axolotl.cli.train conf/job.yaml", "cpu_lion"),
    ("accelerate launch --use_deepspeed --offload_optimizer_device nvme t.py", "async_io cpu_adam"),
    (WRITES, "cpu_adam"),
]


@pytest.fixture
def ops_in(tmp_path):
    for folder in ("conf", "jobs"):
        (tmp_path / folder).mkdir()
    lion = {"optimizer": {"type": "Lion"}, "zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    (tmp_path / "conf/lion.json").write_text(json.dumps(lion))
    (tmp_path / "conf/lamb.json").write_text('{"optimizer": {"type": "Lamb"}}')
    (tmp_path / "conf/job.yaml").write_text("deepspeed: conf/lion.json")
    (tmp_path / "conf/plain.yaml").write_text("distributed_type: MULTI_GPU")

    def ops_in(text, name="run.sh"):
        (file := tmp_path / "jobs" / name).write_bytes(text.encode())
        return " ".join(sorted(ops_in_config(str(file), "0.20.3")))

    return ops_in


@pytest.mark.parametrize(("text", "ops"), SCRIPTS)
def test_the_ops_are_those_of_every_configuration_that_it_may_pass(ops_in, text, ops):
    assert ops_in(text) == ops
    assert ops_in(f"\ufeff#!/bin/bash\n{text}\n".replace("\n", "\r\n"), "submit") == ops


@pytest.mark.parametrize(
    "text",
    [
        "python train.py",
        pytest.param("echo\n" * 20_000 + "python train.py --deepspeed conf/lion.json", id="long"),
        "python train.py --deepspeed $1",
        "python train.py --deepspeed conf/absent.json",
        "python a.py --deepspeed conf/lion.json\npython b.py --deepspeed $(pick-config)",
        "accelerate launch --config_file conf/plain.yaml train.py",
        "A=$B$B\nB=$A$A\npython train.py --deepspeed $A",
        'cat > ds.json <<E\n{"zero_optimization": {"stage": $STAGE}}\nE\npython train.py --deepspeed ds.json',
    ],
)
def test_a_script_that_does_not_tell_is_called_a_script_and_not_broken(ops_in, text):
    with pytest.raises(UsageError, match="is a launch script") as refusal:
        ops_in(text)
    assert "--deepspeed" in refusal.value.fix


def test_nothing_of_it_runs(ops_in, tmp_path):
    assert ops_in(f"X=$(touch {tmp_path}/ran)\npython t.py --deepspeed conf/lamb.json") == "fused_lamb"
    assert not (tmp_path / "ran").exists()


PIECES = st.sampled_from([line for text, _ in SCRIPTS for line in text.splitlines()]) | st.text("A=$'\"{}(\\\0~ ")


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(PIECES, max_size=8), st.sampled_from(["\n", " ", ""]))
def test_any_script_gives_ops_or_a_refusal(ops_in, pieces, separator):
    try:
        ops, step = ops_in(separator.join(pieces)), "none"
    except UsageError as error:
        ops, step = "", error.fix
    assert step and set(ops.split()) <= {"async_io", "cpu_adam", "cpu_lion", "fused_lamb"}
