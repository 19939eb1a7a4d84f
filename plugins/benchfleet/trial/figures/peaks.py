"""The most FLOPs a second that a card can do, which MFU is a share of.

Every figure is dense, with sums kept in fp32, as training keeps them. Data sheets often lead with twice as
much, for 2:4 sparse matrices, and GeForce's with twice that, for sums in fp16. Names must match whole: a card
that merely resembles one of these can be far slower.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Card(NamedTuple):
    """One GPU as its driver lists it, with its peaks in TFLOP/s. None is no such unit, or no known peak."""

    name_pattern: str
    source: str
    fp32: float
    tf32: float | None
    fp16: float
    bf16: float | None
    fp8: float | None = None
    fp4: float | None = None
    fp64: float | None = None

    @property
    def mxfp8(self) -> float | None:
        """The peak of fp8, on a card that scales blocks in hardware. Those are the cards with fp4."""
        return self.fp8 if self.fp4 else None


class _Family(NamedTuple):
    """Cards with the same cores. Their peaks are these multiples of each card's fp32 peak."""

    name_pattern: str
    source: str
    tf32: int | None
    fp16_and_bf16: int
    fp8: int | None = None
    fp4: int | None = None

    def cards(self, fp32_by_model: dict[str, float]) -> list[Card]:
        return [self._card(model, fp32) for model, fp32 in fp32_by_model.items()]

    def _card(self, model: str, fp32: float) -> Card:
        tf32, fp8, fp4 = (times and round(times * fp32, 1) for times in (self.tf32, self.fp8, self.fp4))
        fp16 = round(self.fp16_and_bf16 * fp32, 1)
        return Card(self.name_pattern.format(model), self.source, fp32, tf32, fp16, fp16, fp8, fp4)


_NVIDIA = "https://www.nvidia.com/en-us/data-center"
_AMD = "https://www.amd.com/en/products/accelerators/instinct"
_HOPPER = "https://resources.nvidia.com/en-us-tensor-core"
_ROCM = "https://github.com/ROCm/ROCm/tree/develop/docs/conceptual/gpu-arch"
_ML_ENGINEERING = "https://github.com/stas00/ml-engineering/blob/master/compute/accelerator/README.md"
_GPUMAP = "https://github.com/lamonoai/gpumap/blob/8d5e174f6f25a520db1ada126d4c1fa5c5eb6df9/nvidia/GPU.md"
_HUGGING_FACE = "https://github.com/huggingface/huggingface.js/tree/main/packages/tasks/src"
_LLM_C = "https://github.com/karpathy/llm.c/blob/master/llmc/mfu.h"
_NOS = "https://github.com/autonomi-ai/nos/blob/main/docs/benchmarks/index.md"

_NVIDIA_SERVERS = (
    Card("GB300", _ML_ENGINEERING, 80, 1250, 2500, 2500, 5000, 15000),
    Card("GB200", _ML_ENGINEERING, 80, 1250, 2500, 2500, 5000, 10000),
    Card(r"B300( SXM6 \w+)?", f"{_NVIDIA}/hgx/", 75, 1125, 2250, 2250, 4500, 13500, fp64=1.25),
    Card("B200", f"{_NVIDIA}/hgx/", 75, 1125, 2250, 2250, 4500, 9000, fp64=37),
    Card(r"GH200 (\d+GB|144G HBM3e)", _ML_ENGINEERING, 67, 494.7, 989.4, 989.4, 1978.9),
    Card("H200", f"{_NVIDIA}/h200/", 67, 494.7, 989.4, 989.4, 1978.9, fp64=67),
    Card("H200 NVL", f"{_NVIDIA}/h200/", 60, 417.5, 835.5, 835.5, 1670.5),
    Card(r"H100 (80GB HBM3|SXM\w*( 80GB)?)", f"{_NVIDIA}/h100/", 67, 494.7, 989.4, 989.4, 1978.9, fp64=67),
    Card("H100 NVL", f"{_NVIDIA}/h100/", 60, 417.5, 835.5, 835.5, 1670.5),
    Card("H100 PCIe", _HOPPER, 51.2, 378, 756, 756, 1513, fp64=51.2),
    # An H800 is an H100 with slower links and next to no fp64. The driver gives the SXM board no suffix.
    Card("H800", "https://github.com/astroC86/gpu-datasheet", 67, 494.7, 989.4, 989.4, 1978.9),
    Card("H800 PCIe", "https://github.com/karpathy/nanochat", 51.2, 378, 756, 756, 1513),
    Card("H20( 3e)?", _GPUMAP, 44, None, 148, 148, 296),
    Card(r"A100 (SXM4 \d+GB|PCIE \d+GB|\d+GB PCIe)", f"{_NVIDIA}/a100/", 19.5, 156, 312, 312, fp64=19.5),
    Card(r"A800 (SXM4 \d+GB|80GB PCIe( LC)?|40GB Active)", _GPUMAP, 19.5, 156, 312, 312, fp64=19.5),
    Card("A40", f"{_NVIDIA}/a40/", 37.4, 74.8, 149.7, 149.7),
    Card("A30", _GPUMAP, 10.3, 82.6, 165, 165, fp64=10.3),
    Card("A10", f"{_NVIDIA}/products/a10-gpu/", 31.2, 62.5, 125, 125),
    # Some tables give it the A10's figures, but its tensor cores run at GeForce's rate.
    Card("A10G", _NOS, 35, 35, 70, 70),
    Card("L40S", f"{_NVIDIA}/l40s/", 91.6, 183, 362, 362, 733),
    Card("L40", _GPUMAP, 90.5, 90.5, 181, 181, 362),
    Card("L4", f"{_NVIDIA}/l4/", 30.3, 60, 121, 121, 242.5),
    Card("T4", f"{_NVIDIA}/tesla-t4/", 8.1, None, 65, None),
    Card(r"V100 SXM2 \d+GB", f"{_NVIDIA}/v100/", 15.7, None, 125, None, fp64=7.8),
    Card(r"V100 PCIE \d+GB", f"{_NVIDIA}/v100/", 14, None, 112, None, fp64=7),
)
_RTX = (
    *_Family("GeForce RTX {}", _LLM_C, 1, 2).cards(
        {"3090 Ti": 40, "3090": 35.58, "3080 Ti": 34.1, "3080": 29.77}
        | {"3070 Ti": 21.75, "3070": 20.31, "3060 Ti": 16.2, "3060": 12.74}
    ),
    *_Family("GeForce RTX {}", _LLM_C, 1, 2, 4).cards(
        {"4090": 82.58, "4080 SUPER": 52.22, "4080": 48.74, "4070 Ti SUPER": 44.1, "4070 Ti": 40.09}
        | {"4070 SUPER": 35.48, "4070": 29.15, "4060 Ti": 22.06, "4060": 15.11}
    ),
    # NVIDIA halves this series' fp8 too for sums in fp32, but cuBLAS was measured near the whole rate:
    # https://github.com/QuantumDrizzy/BLACKWALL has 185 TFLOP/s on a 5060 Ti.
    *_Family("GeForce RTX {}", _HUGGING_FACE, 1, 2, 8, 16).cards(
        {"5090": 104.75, "5080": 56.28, "5070 Ti": 43.94, "5070": 30.84, "5060 Ti": 23.7, "5060": 19.18}
    ),
    *_Family("RTX A{}", _GPUMAP, 2, 4).cards(
        {"6000": 38.71, "5000": 27.77, "4500": 23.66, "4000": 19.17, "2000( 12GB)?": 7.99}
    ),
    *_Family("RTX {} Ada Generation", _GPUMAP, 2, 4, 8).cards(
        {"6000": 91.06, "5880": 69.3, "5000": 65.3, "4500": 39.6, "4000": 26.7, "4000 SFF": 19.2}
    ),
    *_Family("RTX PRO {}", _HUGGING_FACE, 2, 4, 8, 16).cards(
        {"6000 Blackwell Workstation Edition": 125.95, "6000 Blackwell Max Q Workstation Edition": 109.7}
        | {"6000 Blackwell Server Edition": 120, "4500 Blackwell": 50.53, "4000 Blackwell": 36.83}
    ),
)
# The name comes from libdrm's list, or from the board's firmware, which adds `OAM` and may drop the `X`.
_AMD_CARDS = (
    Card("MI355(X|X? OAM)", _ML_ENGINEERING, 157.3, None, 2516.6, 2516.6, 5033.2, 10066.3),
    # This is the MI355X's chip, at 2.2 GHz in place of 2.4.
    Card("MI350(X|X? OAM)", _ML_ENGINEERING, 144.2, None, 2306.9, 2306.9, 4613.7, 9227.5),
    Card("MI325(X|X? OAM)", _ML_ENGINEERING, 163.4, 653.7, 1307.4, 1307.4, 2614.9, fp64=163.4),
    Card("MI300X( OAM| HF)?", f"{_AMD}/mi300/mi300x.html", 163.4, 653.7, 1307.4, 1307.4, 2614.9, fp64=163.4),
    # It has six of the MI300X's eight dies.
    Card("MI300A", _ROCM, 122.6, 490.3, 980.6, 980.6, 1961.2, fp64=122.6),
    # Each of a board's two dies is a GPU. The name `MI250X / MI250` may be either board, so it has no peak.
    Card("MI250X", _NOS, 47.9, None, 191.5, 191.5, fp64=47.9),
    Card(r"MI250( \(MCM\) OAM.*)?", _ROCM, 45.3, None, 181, 181, fp64=45.3),
    Card("MI210", f"{_AMD}/mi200/mi210.html", 45.3, None, 181, 181, fp64=45.3),
    Card("MI100", _ROCM, 46.1, None, 184.6, 92.3, fp64=11.5),
    *_Family("Radeon {}", _HUGGING_FACE, None, 2).cards(
        {"RX 7900 XTX": 61.4, "RX 7900 XT": 51.5, "RX 7900 GRE": 46, "RX 7800 XT": 37.3}
        | {"PRO W7900( Dual Slot)?": 61.3, "PRO W7800": 45.25}
    ),
    *_Family("Radeon {}", _HUGGING_FACE, None, 4, 8).cards(
        {"RX 9070 XT": 48.66, "RX 9070": 36.13, "AI PRO R9700": 47.85}
    ),
)
CARDS = (*_NVIDIA_SERVERS, *_RTX, *_AMD_CARDS)

# The narrowest comes first: a label such as `bf16-mxfp8` has its matrix products in that one.
_SPELLINGS = {
    "fp4": r"(mx|nv)?(fp|float)4(e2m1\w*)?|e2m1",
    "mxfp8": r"mx(fp|float)8",
    "fp8": r"(fp|float)8(e\dm\d\w*)?|e4m3\w*|e5m2\w*",
    "bf16": r"bf16|bfloat16",
    "fp16": r"fp16|float16|half",
    "tf32": r"tf32|tfloat32|tensorfloat32",
    "fp32": r"fp32|float32",
    "fp64": r"fp64|float64|double",
}
PRECISIONS = tuple(reversed(_SPELLINGS))


def known_precision(label: str | None) -> str | None:
    """Returns the one of PRECISIONS that a label such as `bfloat16`, `bf16-mixed` or `NVFP4` names."""
    # Lightning's `16-mixed` and `32-true` give only the bits.
    text = re.sub(r"^(\d\d)-(mixed|true)$", r"fp\1", (label or "").lower())
    words = re.findall("[a-z0-9]+", re.sub(r"\b(mx|nv)[-_ ]", r"\1", text))
    # A format that has no peak here, as in `bf16-int8`, must not leave the wider one to stand for it.
    if any(re.fullmatch(r"mx|\w*(fp6|int\d|nf4)|w\da\d+", word) for word in words):
        return None
    named = (name for name, spelt in _SPELLINGS.items() if any(re.fullmatch(spelt, word) for word in words))
    return next(named, None)


def peak_flops_per_s(gpu_name: str | None, precision: str | None) -> float | None:
    """Returns one GPU's peak, or None if it is not known. `precision` is any label for known_precision."""
    name = re.sub("(?i)^(NVIDIA|Tesla|AMD( Instinct)?) ", "", (gpu_name or "").replace("-", " ").strip())
    card = next((card for card in CARDS if re.fullmatch(card.name_pattern, name, re.IGNORECASE)), None)
    column = known_precision(precision)
    teraflops = getattr(card, column) if card and column else None
    return None if teraflops is None else 1e12 * float(teraflops)
