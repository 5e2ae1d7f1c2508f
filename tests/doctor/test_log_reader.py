"""Streams: large, endless in one line, slow, or no text at all."""

import gzip
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsprebuild.doctor.log.diagnosis import diagnose
from dsprebuild.doctor.log.report import render
from dsprebuild.doctor.log.window import BLOCK, MARGIN
from dsprebuild.errors import UsageError

ERROR = "ImportError: /x/cpu_adam.so: undefined symbol: _Z1fv"
STEP = "step 1 loss 2.5\n"

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)


class Trickle(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        return super().read(1)


@pytest.mark.slow
@quick
@given(st.integers(0, 3), st.integers(-60, 10), st.sampled_from(["utf-8", "utf-16-le"]))
def test_a_message_is_found_across_every_seam(margins: int, shift: int, encoding: str) -> None:
    seam = BLOCK // len("a".encode(encoding)) - margins * MARGIN
    lines, padding = divmod(seam + shift, len(STEP))
    log = STEP * lines + " " * padding + ERROR + "\n" + STEP * 3000
    (cause,) = diagnose(io.BytesIO(log.encode(encoding))).causes
    assert (cause.line, cause.text) == (lines + 1, ERROR)


@pytest.mark.slow
@pytest.mark.parametrize("filler", [STEP, "step 1 "], ids=["lines", "one-line"])
def test_memory_does_not_grow_with_the_log(filler: str) -> None:
    repeats = 32 * BLOCK // len(filler)
    stream = io.BytesIO((filler * repeats + ERROR + " " + filler * 9000).encode())
    tracemalloc.start()
    try:
        (cause,) = diagnose(stream).causes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * BLOCK
    assert cause.line == 1 + repeats * filler.count("\n")
    assert ERROR in cause.text
    assert len(cause.text) < 700


def test_short_reads_do_not_hide_the_encoding() -> None:
    assert diagnose(Trickle(ERROR.encode("utf-16-be"))).causes[0].text == ERROR


def test_a_hole_of_nuls_is_not_utf16() -> None:
    assert diagnose(io.BytesIO(b"\0" * 5000 + ERROR.encode())).causes[0].text == ERROR


def test_a_compressed_log_is_refused_with_the_way_out() -> None:
    with pytest.raises(UsageError, match="zcat"):
        diagnose(io.BytesIO(gzip.compress(ERROR.encode())))


@quick
@given(st.binary(max_size=200), st.binary(max_size=200))
def test_any_bytes_around_a_message_give_a_printable_report(before: bytes, after: bytes) -> None:
    diagnosis = diagnose(io.BytesIO(b"starting training\n%b\n%b%b" % (before, ERROR.encode(), after)))
    assert diagnosis.causes[0].rule == "undefined-symbol"
    assert render(diagnosis).replace("\n", "").isprintable()
