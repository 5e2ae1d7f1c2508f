"""Every sample gives its cause first, and every healthy log gives none, however it was pasted."""

import io
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsprebuild.doctor.log.diagnosis import Diagnosis, diagnose
from dsprebuild.doctor.log.rule import Role
from dsprebuild.doctor.log.rules import RULES

LOGS = Path(__file__).parent / "logs"
HEALTHY = sorted(f"healthy/{path.stem}" for path in LOGS.glob("healthy/*.log"))

# For each sample, named after the rule that must come first: the line that shows the cause,
# and the flags of the `dsprebuild build` command, or None if no command must be offered.
ANSWERS: dict[str, tuple[int, str | None]] = {
    "dsprebuild-miss": (2, "--ops fused_adam --arch '9.0'"),
    "dsprebuild-other-miss": (1, None),
    "dsprebuild-unreachable": (2, None),
    "megatron-make": (4, None),
    "torch-compile-no-compiler": (2, None),
    "isolated-build": (3, None),
    "gpu-too-old": (1, None),
    "package-for-other-torch": (1, None),
    "triton-build-failed": (1, "--record -- COMMAND"),
    "extension-failed": (1, "--record -- COMMAND"),
    "missing-extension-file": (1, "--record -- COMMAND"),
    "flashinfer-failed": (2, None),
    "import-needs-toolkit": (4, ""),
    "asks-for-nvcc": (3, "--record -- COMMAND"),
    "no-cuda-home": (4, ""),
    "no-nvcc": (3, ""),
    "cuda-mismatch": (1, "--ops cpu_adam"),
    "no-ninja": (1, "--ops fused_lamb"),
    "no-compiler": (3, "--ops cpu_adam"),
    "no-host-compiler": (3, "--ops fused_lion --arch '7.5'"),
    "gcc-too-new": (3, "--ops fused_adam --arch '9.0a'"),
    "gcc-headers-too-new": (3, "--ops fused_adam --arch '8.6'"),
    "gcc-too-old": (3, "--ops cpu_adam"),
    "old-cxx-standard": (3, "--ops cpu_lion"),
    "misread-arch": (4, "--ops fused_adam --arch '12.0'"),
    "unsupported-arch": (3, "--ops fused_adam --arch '12.0'"),
    "no-gpu-to-build-for": (1, "--ops fused_adam"),
    "empty-arch-list": (3, ""),
    "compiler-killed": (3, "--ops cpu_adagrad"),
    "split-path": (3, "--ops cpu_adam"),
    "triton-toolchain": (1, "--record -- COMMAND"),
    "dsprebuild-extension-miss": (1, "--record -- COMMAND"),
    "triton-libcuda": (2, "--record -- COMMAND"),
    "triton-finds-no-libcuda": (2, None),
    "triton-no-driver": (3, None),
    "no-python-headers": (2, "--ops cpu_adam"),
    "no-cuda-headers": (4, "--ops fused_adam --arch '8.0'"),
    "no-cuda-headers-translated": (2, "--ops fused_adam"),
    "no-cuda-library": (3, "--ops cpu_adam"),
    "no-libaio": (1, "--ops async_io"),
    "unwritable-folder": (3, ""),
    "unwritable-other-folder": (3, ""),
    "shared-folder": (1, "--ops cpu_lion"),
    "unwritable-triton-folder": (1, None),
    "unknown-user": (1, None),
    "disk-full": (3, "--ops cpu_adam"),
    "old-libstdcxx": (1, "--ops cpu_lion"),
    "old-cxxabi": (1, "--ops cpu_adam"),
    "old-glibc": (1, "--ops fused_adam"),
    "missing-library": (3, "--ops async_io"),
    "noexec-folder": (1, "--ops cpu_adam"),
    "unlinked-libaio": (1, "--ops async_io"),
    "undefined-symbol": (1, "--ops fused_adam"),
    "installed-for-other-torch": (1, ""),
    "torch-lacks-arch": (1, None),
    "no-kernel-image": (5, "--ops fused_adam --arch '7.5;9.0'"),
    "illegal-instruction": (2, "--ops cpu_adam"),
    "no-bf16": (1, "--ops transformer_inference"),
    "missing-header": (3, "--ops dc"),
    "compiler-error": (4, "--ops quantizer --arch '6.1'"),
    "link-failed": (1, "--ops cpu_adam"),
    "op-not-installed": (1, "--ops evoformer_attn"),
    "stale-lock": (3, ""),
    "silent-after-jit-start": (1, ""),
    "triton-cache": (1, None),
    "op-incompatible": (1, "--ops sparse_attn"),
    "build-failed": (1, "--ops transformer_inference"),
    "missing-op-file": (1, "--ops utils"),
    "no-optimizer": (1, "--ops cpu_adam"),
}


def sample(name: str) -> str:
    return (LOGS / f"{name}.log").read_text(encoding="utf-8")


def each_line(text: str, form: str) -> str:
    return "".join(form.format(line) + "\n" for line in text.splitlines())


def fold(text: str, width: int) -> str:
    return re.sub(rf"(.{{{width}}})(?=.)", "\\1\n", text)


def wrap(text: str) -> str:
    return "\n".join(textwrap.fill(line, 40) for line in text.splitlines())


def colour(text: str, escape: str) -> str:
    return re.sub(r"\S+", lambda word: f"{escape}[01;31m{escape}[K{word[0]}{escape}[m{escape}[K", text)


# Forms that keep the numbers of the lines.
SAME_LINES: dict[str, Callable[[str], bytes]] = {
    "as-is": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "progress-bars": lambda text: each_line(text, " 10%|█\r 20%|██\r{}").encode(),
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: f"训练失败{text}".encode("utf-16-le"),
    "utf-16-be": lambda text: f"训练失败{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gb18030": lambda text: f"训练失败 {text}".encode("gb18030"),
    "colours": lambda text: colour(text, "\x1b").encode(),
    "colours-spelled": lambda text: colour(text, "^[").encode(),
    "colours-bare": lambda text: colour(text, "").encode(),
    "ranks": lambda text: each_line(text, "[rank12]: {}").encode(),
    "typography": lambda text: text.replace("'", "\u2019").replace(" ", "\u00a0").encode(),
}
FORMS: dict[str, Callable[[str], bytes]] = {
    **SAME_LINES,
    "one-line": lambda text: text.replace("\n", " ").encode(),
    "run-together": lambda text: text.replace("\n", "").encode(),
    "wrapped": lambda text: wrap(text).encode(),
    "folded": lambda text: fold(text, 23).encode(),
    "folded-by-rank": lambda text: each_line(fold(text, 31), " 3: [rank3]: {}").encode(),
    "boxed": lambda text: each_line(wrap(text), "│ {:60} │").encode(),
    "interleaved": lambda text: each_line(text, "[rank0]: {0}\n[rank2]: step 4\n[rank1]: {0}").encode(),
    "reversed": lambda text: "\n".join(reversed(text.splitlines())).encode(),
    "chatter": lambda text: f"Помогите! Ça échoue:\n```\n{text}```\nどうすればいいですか".encode(),
    "after-a-healthy-import": lambda text: (sample("healthy/import-probes") + text).encode(),
    "appended-by-powershell": lambda text: b"Starting another training run\n" + text.encode("utf-16"),
}


def answer_in(diagnosis: Diagnosis) -> tuple[list[str], str | None]:
    return [cause.rule for cause in diagnosis.causes], diagnosis.request and diagnosis.request.command()


def right_answer(name: str) -> tuple[list[str], str | None]:
    if name in HEALTHY:
        return [], None
    flags = ANSWERS[name][1]
    return [name], None if flags is None else f"dsprebuild build {flags}".strip()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ANSWERS, *HEALTHY])
def test_every_form_gives_the_same_answer(name: str) -> None:
    diagnoses = {form: diagnose(io.BytesIO(change(sample(name)))) for form, change in FORMS.items()}
    assert {form: answer_in(each) for form, each in diagnoses.items()} == dict.fromkeys(FORMS, right_answer(name))
    lines = {cause.line for form in SAME_LINES for cause in diagnoses[form].causes}
    assert lines == set(ANSWERS.get(name, ())[:1])


@pytest.mark.parametrize("name", ANSWERS)
def test_the_line_is_quoted(name: str) -> None:
    text = sample(name)
    cause = diagnose(io.BytesIO(colour(text, "\x1b").encode())).causes[0]
    assert text.splitlines()[cause.line - 1].strip().endswith(cause.text.removeprefix("COMMAND"))


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from([*ANSWERS, *HEALTHY]), st.data())
def test_white_space_anywhere_changes_nothing(name: str, data: st.DataObject) -> None:
    text = sample(name)
    places = st.tuples(st.integers(0, len(text)), st.sampled_from([" ", "\t", "\n", "\r\n", "\n    "]))
    for place, space in data.draw(st.lists(places, max_size=20)):
        # A line that begins like `12: ` reads as srun's label, and loses that part.
        if not re.match(r"\s*[\d\s]+:", text[place:]):
            text = text[:place] + space + text[place:]
    assert answer_in(diagnose(io.BytesIO(text.encode()))) == right_answer(name)


def test_every_cause_has_a_sample() -> None:
    causes = {rule.name for rule in RULES if rule.role in (Role.CAUSE, Role.SUSPECT, Role.SYMPTOM)}
    assert causes - set(ANSWERS) == {"remote-environment"}  # never first; test_log_diagnosis.py has it
    assert {path.stem for path in LOGS.glob("*.log")} == set(ANSWERS)
