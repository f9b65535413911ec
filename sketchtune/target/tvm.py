"""TVM's target strings, dicts and tags, as the kind and the options of a `Target`.

An option is honoured, or has no bearing on the code, or is refused.
"""

import json
import platform
import re
import shlex
from collections.abc import Mapping
from typing import Any

from sketchtune.errors import Error
from sketchtune.target import host
from sketchtune.target.cpu import CPU_ARCHS, EXTENSIONS, included_archs
from sketchtune.target.cuda import CUDA_ARCHS

# For each instruction set, a pattern of LLVM's names for the processors that have it and nothing more that we use.
_PROCESSORS = {
    "x86-64-v2": "x86-64-v2|nehalem|corei7(-avx)?|westmere|(sandy|ivy)bridge|core-avx-i|slm|silvermont|tremont"
    "|goldmont(-plus)?|btver2|bdver[123]",
    "x86-64-v3": "x86-64-v3|haswell|core-avx2|broadwell|skylake|kn[lm]|bdver4|znver[123]",
    "x86-64-v3+avxvnni": "(alder|raptor|meteor|arrow|lunar|panther)lake(-s)?|gracemont|(sierra|clearwater)forest",
    "x86-64-v4": "x86-64-v4|skylake-avx512|skx|cannonlake",
    "x86-64-v4+avx512vnni": "(cascade|cooper|tiger|rocket)lake|icelake-(client|server)|znver4",
    "x86-64-v4+avx512vnni+avxvnni": "(sapphire|emerald|granite|diamond)rapids(-d)?|znver5",
    "aarch64": "cortex-a(35|53|57|72|73)|carmel|thunderx.*|a64fx",
    "aarch64+dotprod": r"cortex-(a(55|7[5-8]|[57]\d\d)|x\d+)(ae|c)?|neoverse-.+|apple-m\d|ampere1.?|grace|tsv110",
}
# Features that an arch implies beside its own, and those that make `-mattr=+...` choose a newer arch.
_IMPLIED = {"x86-64-v2": "sse[23]?|sse4.1", "x86-64-v3": "avx", "aarch64": r"neon|fp-armv8|v8(\.\d)?a"}
_RAISING = {"avx2": "x86-64-v3", **dict.fromkeys(("avx512f", "avx512bw", "avx512dq", "avx512vl"), "x86-64-v4")}

_GPUS = {
    "sm_70": "nvidia-v100|nvidia-titan-v|quadro-gv100",
    "sm_75": r"nvidia-t4|nvidia-titan-rtx|geforce-rtx-20.+|(quadro-)?rtx-\d000|t[12]000",
    "sm_80": "nvidia-a(100|30)",
    "sm_86": r"nvidia-a(2|10g?|16|40)|rtx-a\d000|geforce-rtx-30.+",
    "sm_87": "jetson-(agx-)?orin.*",
    "sm_89": "geforce-rtx-40.+|nvidia-l40?s?",
    "sm_90": "nvidia-h[12]00",
    "sm_100": "nvidia-b[12]00",
    "sm_110": "jetson-agx-thor",
    "sm_120": "geforce-rtx-50.+",
}

_DESCRIPTIVE = ("keys", "tag", "device", "model", "jit", "target_device_type")
# Options that are accepted only at the values that ask for nothing special.
_USUAL: dict[str, tuple[Any, ...]] = {"opt-level": (2, 3), "mfloat-abi": ("hard",), "from_device": (0,)}
_SWITCHES = "fast-math.*|libs|cl-opt|link-params|system-lib|unpacked-api"
_OFF: tuple[Any, ...] = (False, "", [], "false", "False")


def is_tvms(spelling: str) -> bool:
    return re.match(r"\s*(\{|[\w-]+/|\w+\s+-)", spelling) is not None


def translated(spelling: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    given = _options(spelling)
    if "kind" not in given:
        given = _tagged(str(given.get("tag", ""))) | given
    if (kind := given.pop("kind")) not in ("llvm", "cuda"):
        raise Error(f"TVM's target {kind!r} is not supported; only llvm and cuda are")
    if (on := given.pop("host", None)) and _options(on).get("kind") != "llvm":
        raise Error(f"the host {on!r} is not supported; a kernel is called from this machine, whose kind is llvm")
    options = _cpu(given) if kind == "llvm" else _cuda(given)
    for name, value in given.items():
        is_usual = value in (_OFF if re.fullmatch(_SWITCHES, name) else _USUAL.get(name, ()))
        if not (is_usual or name in _DESCRIPTIVE or name.startswith("feature.")):
            raise _refusal(name, value, "leave it out")
    return "cpu" if kind == "llvm" else kind, options


def _refusal(name: str, value: object, fix: str) -> Error:
    return Error(f"the target's option {name}={value} cannot be honoured; {fix}")


def _options(spelling: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        if not isinstance(spelling, str) or spelling.lstrip().startswith("{"):
            found = json.loads(spelling) if isinstance(spelling, str) else spelling
            return {str(name): value for name, value in dict(found).items()}
        first, *words = shlex.split(spelling)
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"cannot read the target {spelling!r}: {error}") from None
    options: dict[str, Any] = {"tag" if "/" in first else "kind": first}
    for word in words:
        name, has_value, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or name in options:
            raise Error(f"cannot read {word!r} in the target {spelling!r}; give each option once, as -name=value")
        options[name] = int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else value if has_value else True
    return options


def _tagged(tag: str) -> dict[str, Any]:
    if arch := _matching(_GPUS, tag.removeprefix("nvidia/")):
        return {"kind": "cuda", "arch": arch}
    if size := re.fullmatch(r"aws/cpu/c5\.(large|(|2|4|9|12|18|24)xlarge)", tag):
        cores = 1 if size[1] == "large" else 2 * int(size[2] or 1)
        return {"kind": "llvm", "mcpu": "cascadelake" if cores in (24, 48) else "skylake-avx512", "num-cores": cores}
    if tag == "raspberry-pi/4b-aarch64":
        return {"kind": "llvm", "mcpu": "cortex-a72", "num-cores": 4}
    if tag in ("arm/rasp4b64", "arm/rk3399", "arm/ultra96"):
        return {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
    raise Error(
        f"the tag {tag!r} names no processor that is supported: x86-64, AArch64, or a GPU from sm_70 on; "
        "give a kind and its options, as in 'cuda -arch=sm_80'"
    )


def _matching(patterns: Mapping[str, str], name: object) -> str | None:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, str(name))), None)


def _cpu(given: dict[str, Any]) -> dict[str, Any]:
    """Take the options of an `llvm` target out of `given`."""
    options = {"cores": given.pop("num-cores")} if "num-cores" in given else {}
    triple, processor, features = given.pop("mtriple", ""), given.pop("mcpu", ""), given.pop("mattr", ())
    features = features if isinstance(features, list | tuple) else str(features).split(",")
    machine = re.fullmatch(r"(x86_64|aarch64)(-(unknown|pc|none))?-linux(-gnu)?", str(triple))
    if triple and not machine:
        raise _refusal("mtriple", triple, "kernels are for x86_64-linux-gnu or aarch64-linux-gnu")
    wanted = machine[1] if machine else platform.machine()
    adds_features = any(str(each).startswith("+") for each in features)
    is_here = processor == "native" or (not processor and not adds_features and wanted == platform.machine())
    if is_here:
        arch = host.host_archs()[-1]
        extensions = set(host.host_extensions(arch))
    elif not processor or (processor, wanted) == ("generic", "aarch64"):
        arch, extensions = next(name for name, each in CPU_ARCHS.items() if each.machine == wanted), set()
    elif known := _matching(_PROCESSORS, processor):
        arch, extensions = known.split("+")[0], set(known.split("+")[1:])
    else:
        raise _refusal("mcpu", processor, "name a processor of x86-64-v2 or later, or of AArch64")
    if machine and CPU_ARCHS[arch].machine != wanted:
        raise _refusal("mcpu", processor, f"it is no processor of {triple}")
    for feature in filter(None, map(str, features)):
        arch, extensions = _with_feature(arch, extensions, feature)
    if (width := given.pop("vector-width", 0)) not in (-1, 0, 8 * CPU_ARCHS[arch].vector_bytes):
        raise _refusal("vector-width", width, f"{arch} has {8 * CPU_ARCHS[arch].vector_bytes} bits")
    return options if is_here and not features else options | {"arch": arch, "extensions": sorted(extensions)}


def _with_feature(arch: str, extensions: set[str], feature: str) -> tuple[str, set[str]]:
    """Apply one item of `-mattr`, such as "+avx2" or "-avx512f"."""
    name, family = feature[1:], [each for each in CPU_ARCHS if CPU_ARCHS[each].machine == CPU_ARCHS[arch].machine]
    having = [
        each for each in family if name in CPU_ARCHS[each].features or _matching(_IMPLIED, name) in included_archs(each)
    ]
    if feature[0] == "-" and (lacking := [each for each in included_archs(arch) if each not in having]):
        return lacking[-1], {each for each in extensions - {name} if EXTENSIONS[each] in lacking}
    if feature[0] == "+" and (having or EXTENSIONS.get(name) in family):
        least = (_RAISING | EXTENSIONS).get(name, arch)
        return max(arch, least, key=family.index), extensions | ({name} & EXTENSIONS.keys())
    raise _refusal("mattr", feature, f"code for {arch} cannot be made {'without' if having else 'with'} {name}")


def _cuda(given: dict[str, Any]) -> dict[str, Any]:
    """Take the options of a `cuda` target out of `given`."""
    options = {}
    if arch := given.pop("arch", None) or given.pop("mcpu", None):
        options["arch"] = re.sub(r"(?<=\d)[af]$", "", str(arch))  # We add the suffix where an instruction needs it.
    limits = CUDA_ARCHS.get(options.get("arch", ""), next(iter(CUDA_ARCHS.values())))
    fixed = {"thread_warp_size": limits.warp_size, "registers_per_block": limits.registers}
    fixed |= dict.fromkeys(("max_num_threads", "max_threads_per_block"), limits.max_threads)
    for name, value in fixed.items():
        if (stated := given.pop(name, value)) != value:
            raise _refusal(name, stated, f"kernels are made for {value}")
    if isinstance(shared := given.get("max_shared_memory_per_block"), int) and shared < limits.static_shared_bytes:
        raise _refusal("max_shared_memory_per_block", shared, f"any kernel may use {limits.static_shared_bytes}")
    sizes = {"max_shared_memory_per_block": "l1_bytes", "l2_cache_size_bytes": "l2_bytes"}
    return options | {ours: given.pop(theirs) for theirs, ours in sizes.items() if theirs in given}
