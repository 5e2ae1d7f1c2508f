import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.accelerators.arch import Arch, format_archs
from dsprebuild.accelerators.cuda.archs import buildable_for, parse_archs, why_cuda_cannot_build
from dsprebuild.errors import UsageError
from dsprebuild.model.cpu import features_of, level_of, parse_levels


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("7.0;7.5;8.0", "7.0;7.5;8.0"),
        (" 8.0, 7.0  7.5; ", "7.0;7.5;8.0"),
        ("sm_80 SM80 80 compute_80", "8.0"),
        ("9.0a sm_90a 9.0", "9.0;9.0a"),
        ("12.0+PTX 120 100", "10.0;12.0+PTX"),
        ("8.6 + ptx", "8.6+PTX"),
        ("A100,v100", "7.0;8.0"),
        ("NVIDIA GeForce RTX 4090, Tesla V100-SXM2-32GB", "7.0;8.9"),
        ("10.0f sm_120f", "10.0f;12.0f"),
        ("Ampere", "8.0;8.6+PTX"),
        ("Blackwell", "10.0;10.3;12.0;12.1+PTX"),
        ("Kepler+Tesla Maxwell;Ampere+Tegra Blackwell+Tegra", "3.7;5.0;5.2+PTX;8.7;11.0"),
        ("Ada+PTX", "8.9+PTX"),
        ('"7.5;8.0"\r\n', "7.5;8.0"),
    ],
)
def test_archs_are_read_as_people_type_them(typed, meant):
    assert format_archs(parse_archs(typed)) == meant


@pytest.mark.parametrize(
    "typed", ["", ";", "8", "8.", "8.00", "1.0", "8.0b", "gfx90a", "8.0+SASS", "\u0668.\u0660", "7.0-8.0"]
)
def test_a_malformed_arch_is_refused(typed):
    with pytest.raises(UsageError, match="GPU arch"):
        parse_archs(typed)


PRINTED_BY_NVIDIA_SMI = {
    "Tesla P100-PCIE-16GB": "6.0",
    "NVIDIA GeForce GTX 1080 Ti": "6.1",
    "Tesla V100S-PCIE-32GB": "7.0",
    "NVIDIA TITAN V": "7.0",
    "Tesla T4": "7.5",
    "NVIDIA TITAN RTX": "7.5",
    "Quadro RTX 6000": "7.5",
    "NVIDIA GeForce RTX 2080 Ti": "7.5",
    "NVIDIA A100 80GB PCIe": "8.0",
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb": "8.0",
    "NVIDIA RTX A6000": "8.6",
    "NVIDIA RTX A2000 12GB": "8.6",
    "NVIDIA GeForce RTX 3080 Laptop GPU": "8.6",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "8.9",
    "NVIDIA GeForce RTX 4090 D": "8.9",
    "NVIDIA RTX 6000 Ada Generation": "8.9",
    "NVIDIA RTX 4000 SFF Ada Generation": "8.9",
    "NVIDIA L40S": "8.9",
    "NVIDIA H100 80GB HBM3": "9.0",
    "NVIDIA H100 NVL": "9.0",
    "NVIDIA GH200 144G HBM3e": "9.0",
    "NVIDIA B300 SXM6": "10.3",
    "NVIDIA B300 SXM6 AC": "10.3",
    "NVIDIA T4G": "7.5",
    "NVIDIA L2": "8.9",
    "NVIDIA RTX A1000": "8.6",
    "NVIDIA GeForce RTX 5050": "12.0",
    "RTX PRO 6000": "12.0",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "12.0",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "12.0",
    "NVIDIA GB10": "12.1",
}
SPELLINGS = PRINTED_BY_NVIDIA_SMI | {"80": "8.0", "7.5": "7.5", "sm_90a": "9.0a", "rtx2080ti": "7.5"}


@pytest.mark.parametrize(("name", "arch"), PRINTED_BY_NVIDIA_SMI.items())
def test_a_gpu_is_known_by_the_name_that_nvidia_smi_prints(name, arch):
    assert format_archs(parse_archs(name)) == arch


@given(
    st.lists(st.tuples(st.sampled_from(list(SPELLINGS)), st.sampled_from(["", "+PTX", " + ptx"])), min_size=1),
    st.sampled_from([" ", "  ", ",", "; ", "\r\n"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_a_list_of_names_means_what_each_name_means(entries, separator, case):
    typed = case(separator.join(name + ptx for name, ptx in entries))
    assert parse_archs(typed) == parse_archs(";".join(SPELLINGS[name] + ptx for name, ptx in entries))


@pytest.mark.parametrize(
    "typed",
    ["RTX 6000", "RTX 6000, Ada", "RTX PRO 7000 Blackwell", "H900 80GB HBM3", "H100 Ultra", "A10 0", "8.0 PCIe", "NVL"],
)
def test_an_unknown_or_ambiguous_name_is_never_guessed(typed):
    with pytest.raises(UsageError, match="not a GPU arch"):
        parse_archs(typed)


ARCHS = st.builds(Arch, st.integers(3, 20), st.integers(0, 9), st.sampled_from(["", "a", "f"]), st.booleans())


@given(st.lists(ARCHS, min_size=1))
def test_printed_archs_read_back(archs):
    parsed = parse_archs(format_archs(archs))
    assert {arch.cubin for arch in parsed} == {arch.cubin for arch in archs}
    assert {arch for arch in parsed if arch.ptx} == {arch for arch in archs if arch.ptx}
    assert parse_archs(format_archs(parsed)) == parsed


@given(st.text() | st.text("0123456789.;+PTXsm_av- "), st.sampled_from([parse_archs, parse_levels]))
def test_any_text_is_read_or_refused(text, parse):
    try:
        assert parse(text)
    except UsageError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("cuda", "arch", "reason"),
    [
        ((13, 0), "7.0", "needs CUDA 12.x or older"),
        ((12, 4), "12.0", "needs CUDA 12.8 or newer"),
        ((11, 7), "9.0", "needs CUDA 11.8 or newer"),
        ((12, 8), "10.0f", "needs CUDA 12.9 or newer"),
        ((13, 0), "9.0f", "knows no GPU arch"),
        ((12, 4), "8.1", "knows no GPU arch"),
    ],
)
def test_a_cuda_that_cannot_build_an_arch_names_one_that_can(cuda, arch, reason):
    assert reason in why_cuda_cannot_build(cuda, parse_archs(arch)[0])


def test_a_gpu_newer_than_the_cuda_takes_an_older_arch_of_its_family():
    assert [buildable_for((11, 7), gpu) for gpu in parse_archs("8.0 8.9 9.0")] == [Arch(8, 0), Arch(8, 6), None]


@pytest.mark.parametrize(("embedded", "other"), [("8.7", "8.9"), ("8.8", "8.9"), ("7.2", "7.5"), ("10.1", "10.3")])
def test_code_for_an_embedded_gpu_runs_on_that_gpu_alone(embedded, other):
    [code], [gpu] = parse_archs(embedded), parse_archs(other)
    assert code.cubin_runs_on(code) and not code.cubin_runs_on(gpu)


@pytest.mark.parametrize(
    ("code", "cubin_runs_on", "ptx_runs_on"),
    [
        ("7.0", "7.0;7.5", "7.0;7.2;7.5;8.0;8.7;8.9;10.0;10.1;10.3;12.0;12.1"),
        ("8.0", "8.0;8.9", "8.0;8.7;8.9;10.0;10.1;10.3;12.0;12.1"),
        ("10.0", "10.0;10.3", "10.0;10.1;10.3;12.0;12.1"),
        ("10.0a", "10.0", "10.0"),
        ("10.0f", "10.0;10.3", "10.0;10.3"),
        ("12.1f", "12.1", "12.1"),
    ],
)
def test_where_each_kind_of_code_runs(code, cubin_runs_on, ptx_runs_on):
    [arch], gpus = parse_archs(code), parse_archs("7.0 7.2 7.5 8.0 8.7 8.9 10.0 10.1 10.3 12.0 12.1")
    assert format_archs(filter(arch.cubin_runs_on, gpus)) == cubin_runs_on
    assert format_archs(filter(arch.ptx_runs_on, gpus)) == ptx_runs_on


def test_cuda_12_builds_old_and_specific_archs():
    assert [why_cuda_cannot_build((12, 4), arch) for arch in parse_archs("7.0 9.0a+PTX")] == [None, None]


def test_cpu_levels_are_read_as_people_type_them():
    assert parse_levels("X86_64-V4, avx2;v3 x86-64") == (1, 3, 4)


def test_one_missing_feature_lowers_the_level():
    assert level_of(features_of(4)) == 4
    assert level_of(features_of(4) - {"avx512bw"}) == 3
    assert level_of(features_of(4) - {"fma"}) == 2
    assert level_of(set()) == 1
