import platform
import shutil
import subprocess
import sys

import pytest

from torchbook.recipes.environment.illegal_instruction import (
    Diagnosis,
    cpu_flags,
    diagnose,
    feature_of,
)

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="needs Linux on x86-64, and gcc",
)
needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="needs the program gdb")

INSTRUCTIONS = """
vpxord %zmm0,%zmm0,%zmm0; vaddps %zmm1,%zmm2,%zmm3; kmovw %eax,%k1; vcvtusi2sd %rax,%xmm0,%xmm0
vpdpbusd %zmm0,%zmm1,%zmm2; {vex} vpdpbusd %ymm0,%ymm1,%ymm2; vdpbf16ps %zmm0,%zmm1,%zmm2
vpermb %zmm0,%zmm1,%zmm2; tilezero %tmm0; vprotd $7,%xmm0,%xmm0; vcvtph2ps %xmm0,%ymm0
vfmadd231ps %ymm0,%ymm1,%ymm2; vfmaddps %xmm0,%xmm1,%xmm2,%xmm3; vpaddd %ymm0,%ymm1,%ymm2
vpaddd %xmm0,%xmm1,%xmm2; vaddps %ymm0,%ymm1,%ymm15; vpermilps $1,%ymm0,%ymm1; vzeroupper
vbroadcastss %xmm0,%ymm0; vbroadcastss (%rax),%ymm0; vptest %ymm0,%ymm1; shlx %eax,%ebx,%ecx
andn %eax,%ebx,%ecx; popcnt %eax,%ebx; pcmpgtq %xmm0,%xmm1; roundss $1,%xmm0,%xmm1
pshufb %xmm0,%xmm1
"""


@pytest.mark.parametrize("instruction", INSTRUCTIONS.strip().replace("\n", "; ").split("; "))
def test_the_assembler_needs_the_same_feature(instruction, tmp_path):
    def assembles(*extensions):
        source = "".join(f".arch {name}\n" for name in ["generic64", *extensions]) + instruction
        command = ["as", "-o", tmp_path / "out.o"]
        return not subprocess.run(command, input=source.encode(), capture_output=True).returncode

    feature = feature_of(instruction)
    name = {"bmi1": "bmi", "sse4_1": "sse4.1", "sse4_2": "sse4.2"}.get(feature, feature)
    before = {"avx512f": "avx2", "avx2": "avx", "avx": "sse4.2", "sse4.2": "sse4.1"}
    assert assembles(f".{name}")
    assert not assembles(f".{before.get(name, 'sse2')}")


def test_plain_instructions_need_nothing():
    for instruction in ("ud2", "andnps %xmm0,%xmm1", "pextrw $1,%xmm0,%eax", "verr %ax", ""):
        assert feature_of(instruction) is None


def program(folder, instruction):
    source = f'int main() {{ __asm__("{instruction}"); }}'
    subprocess.run(["gcc", "-xc", "-", "-o", folder / "demo"], input=source.encode(), check=True)
    return [folder / "demo"]


@needs_gdb
@pytest.mark.parametrize(
    ("feature", "instruction"),
    [("avx512f", "vpxord %zmm0,%zmm0,%zmm0"), ("xop", "vprotd $0x7,%xmm0,%xmm0")],
)
def test_it_crashes_exactly_where_the_cpu_lacks_the_feature(feature, instruction, tmp_path):
    found = diagnose(program(tmp_path, instruction))
    if feature in cpu_flags():
        assert found is None
    else:
        assert found == Diagnosis("demo", "main", instruction, feature, False)
        assert f"uses {feature}, which this CPU lacks" in found.advice


@needs_gdb
def test_a_trap_and_another_signal_are_not_blamed_on_the_cpu(tmp_path):
    assert "trap" in diagnose(program(tmp_path, "ud2")).advice
    assert diagnose(program(tmp_path, "nop")) is None
    with pytest.raises(RuntimeError, match="SIGSEGV"):
        diagnose(program(tmp_path, "movl $1, 0"))


def test_a_feature_that_the_cpu_has_is_not_said_to_be_lacking():
    advice = Diagnosis("demo", "main", "vpxord %zmm0,%zmm0,%zmm0", "avx512f", True).advice
    assert advice.startswith("This CPU has avx512f") and "lacks" not in advice


def test_an_unknown_instruction_is_named_and_the_cpu_is_not_blamed():
    advice = Diagnosis("demo", "main", "xsaves (%rax)", None, None).advice
    assert "xsaves" in advice and "lacks" not in advice
