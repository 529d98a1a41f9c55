"""After "Illegal instruction": which library, which instruction, and which CPU feature it needs."""

# Needs from the system: Linux on x86-64, and gdb with its Python support

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..internals.debug_cpp import DebugError, crash_site

__all__ = ["Diagnosis", "cpu_flags", "diagnose", "feature_of"]

# The first match wins. Instructions are in gdb's default syntax, features as Linux names them.
_FEATURES = {
    "amx_tile": r"%tmm|^(ldtilecfg|sttilecfg|tilerelease)",
    "avx_vnni": r"^\{vex\} vpdp",
    "avx512_vnni": r"^vpdp(busd|wssd)",
    "avx512_bf16": r"^(vdpbf16ps|vcvtne2?ps2bf16)",
    "avx512_fp16": r"^v(add|sub|mul|div|sqrt|min|max|fn?m(add|sub)\d+)[ps]h ",
    "avx512vbmi": r"^vperm([it]2)?b ",
    "avx512f": r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\{1to|^vpbroadcast. %[er]"
    r"|^v(pternlog|pro[lr]|p(and|andn|or|xor)[dq] |movdq[au]\d|cvtusi|cvtt?s[sd]2usi|rndscale"
    r"|perm[it]2|p(max|min)[su]q|pmullq|(extract|insert|broadcast)[fi](32|64)x)",
    "xop": r"^vp(rot|perm |cmov|macs|com[a-z]*[bwdq] |sh[al][bwdq] )",
    "fma": r"^vfn?m(add|sub|addsub|subadd)(132|213|231)",
    "fma4": r"^vfn?m(add|sub)",
    "f16c": r"^vcvt(ph2ps|ps2ph) ",
    "avx2": r"^v(pbroadcast|p?gather|(insert|extract|broadcast|perm2)i128|perm(d|q|ps|pd) "
    r"|ps(ll|rl|ra)v|pblendd|pmaskmov|broadcasts[sd] %xmm)"
    r"|^vp(?!ermil|erm2f|test).*%ymm|^v(movntdqa|mpsadbw).*%ymm",
    "avx": r"^v.*%[xy]mm|^vzero",
    "bmi2": r"^(shlx|shrx|sarx|rorx|mulx|pdep|pext|bzhi) ",
    "bmi1": r"^(andn|bextr|blsi|blsr|blsmsk) ",
    "popcnt": r"^popcnt ",
    "sse4_2": r"^(crc32|pcmpgtq|pcmp[ei]str)",
    "sse4_1": r"^(round[ps][sd]|p?blend|ptest|pmulld|p(insr|extr)[bdq]|pmov[sz]x|insertps)",
    "ssse3": r"^(pshufb|palignr|pabs|pmaddubsw)",
}


@dataclass(frozen=True)
class Diagnosis:
    """The instruction that a program died of, where it lies, and the CPU feature that it needs."""

    library: str
    function: str
    instruction: str
    feature: str | None
    """None for a deliberate trap, and for an instruction that is not in the table."""
    cpu_has_it: bool | None

    @property
    def advice(self) -> str:
        """What that means, and what to do about it, in a sentence or two."""
        if re.match(r"ud[012]\b", self.instruction):
            return f"{self.library} stopped itself with a trap. That is its bug, not the CPU's."
        if self.feature is None:
            return f"The feature that `{self.instruction}` needs is not in the table."
        if self.cpu_has_it:
            return (
                f"This CPU has {self.feature}, so {self.library} needs a later extension of it, "
                "or one that the system has not enabled."
            )
        return (
            f"{self.library} uses {self.feature}, which this CPU lacks. "
            "Install a build without it, or compile it on this machine."
        )


def cpu_flags() -> frozenset[str]:
    """The features of this CPU, such as "avx2", as Linux lists them.

    A virtual machine may hide some of its host's. The set is empty on a CPU that is not x86.
    """
    found = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return frozenset(found[1].split() if found else ())


def feature_of(instruction: str) -> str | None:
    """The feature that an x86-64 instruction needs. Most of AVX-512 counts as avx512f.

    `instruction` is as gdb prints it. The result is a name of `cpu_flags`, or None if the
    instruction is not in the table.
    """
    text = " ".join(instruction.lower().split())
    return next((name for name, pattern in _FEATURES.items() if re.search(pattern, text)), None)


def diagnose(
    code: str | Sequence[str | Path], *, env: Mapping[str, str] | None = None, timeout: float = 300
) -> Diagnosis | None:
    """Find the instruction that kills `code` with SIGILL. It returns None if the code ends well.

    `code` is Python source, or a command given as a list, and runs under gdb. `env` adds to the
    environment. Raises DebugError if gdb cannot run, or if the code fails in another way or takes
    over `timeout` seconds.
    """
    stop = crash_site(code, env=env, timeout=timeout)
    if stop is None:
        return None
    top = stop.frames[0]
    if stop.signal != "SIGILL":
        raise DebugError(f"the code died of {stop.signal} in {top.library}, not of SIGILL")
    feature = feature_of(stop.instruction)
    has_it = feature in cpu_flags() if feature else None
    return Diagnosis(top.library, top.function, stop.instruction, feature, has_it)
