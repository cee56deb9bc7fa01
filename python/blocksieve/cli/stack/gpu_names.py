"""A GPU's architecture from its name. Whole models are looked up, since a name's digits do not tell its age."""

from __future__ import annotations

import re

# Compute capabilities, and AMD's gfx names. Each series is a prefix and the models that follow it.
_MODELS = {
    "3.5": {"": "K20 K40 K40C K40M", "GTX": "780"},
    "3.7": {"": "K80"},
    "5.0": {"GTX": "750 950M 960M", "": "M10 K620 K1200 K2200 MX110 MX130"},
    "5.2": {"GTX": "950 960 970 970M 980 980M TITANX", "": "M40 M60 M2000 M4000 M5000 M6000"},
    "6.0": {"": "P100 GP100"},
    "6.1": {
        "GTX": "1050 1060 1070 1080",
        "TITAN": "X XP",
        "MX": "150 250 330 350",
        "": "GT1030 P4 P40 P400 P600 P620 P1000 P2000 P2200 P3200 P4000 P5000 P6000",
    },
    "7.0": {"": "V100 V100S GV100 TITANV"},
    "7.5": {
        "GTX": "1630 1650 1660",
        "RTX": "2060 2070 2080",
        "QUADRORTX": "3000 4000 5000 6000 8000",
        "": "T4 T4G T400 T500 T550 T600 T1000 T1200 T2000 TITANRTX MX450 MX550",
    },
    "8.0": {"": "A30 A100 A800"},
    "8.6": {
        "RTX": "2050 3050 3060 3070 3080 3090",
        "": "A2 A10 A10G A16 A40 A400 A500 A1000 A2000 A3000 A4000 A4500 A5000 A5500 A6000 MX570",
    },
    "8.7": {"": "ORIN"},
    "8.9": {
        "RTX": "4050 4060 4070 4080 4090 4090D",
        "": "L2 L4 L20 L40 L40S 500ADA 1000ADA 2000ADA 3000ADA 3500ADA 4000ADA 4500ADA 5000ADA 5880ADA 6000ADA",
    },
    "9.0": {"": "H20 H100 H200 H800 GH200"},
    "10.0": {"": "B100 B200 GB200"},
    "10.3": {"": "B300 GB300"},
    "12.0": {
        "RTX": "5050 5060 5070 5080 5090 5090D 5090DV2",
        "RTXPRO": "500 1000 2000 3000 4000 4500 5000 6000",
    },
    "12.1": {"": "GB10 DGXSPARK"},
    "gfx1100": {"RX": "7900", "PROW": "7800 7900"},
    "gfx1101": {"RX": "7700 7800", "PROW": "7700"},
    "gfx1102": {"RX": "7600", "PROW": "7500 7600"},
    "gfx1103": {"": "740M 760M 780M"},
    "gfx1151": {"": "8050S 8060S"},
    "gfx1200": {"RX": "9060"},
    "gfx1201": {"RX": "9070", "": "AIPROR9700"},
}
_ARCHITECTURES = {
    prefix + model: architecture
    for architecture, series in _MODELS.items()
    for prefix, models in series.items()
    for model in models.split()
}
# Makers, editions, sockets and memory, none of which changes the architecture.
_IGNORED = re.compile(
    r"\(R\)|\(TM\)|\b(NVIDIA|GEFORCE|TESLA|AMD|RADEON|GRAPHICS|LAPTOP|NOTEBOOK|MOBILE|GPU|WITH|MAX Q|DESIGN|GENERATION"
    r"|BLACKWELL|WORKSTATION|SERVER|EDITION|SFF|PCIE|NVL|SXM[0-9]?|HBM[0-9]E?|[0-9]+ ?GB?)\b"
    r"|(?<![A-Z])(TI|SUPER|XTX|XT|GRE)+\b"
)


def architecture(name: str) -> str:
    """Such as "8.6" or "gfx1100"."""
    if gfx := re.search(r"\bgfx[0-9]+[0-9a-fx]\b", name.lower()):
        return gfx[0]
    model = _IGNORED.sub("", re.sub(r"[\s_®™-]+", " ", name.upper())).replace(" ", "")
    # People leave out these words, or add them. A bare "RTX 4000" stays unknown: three generations have one.
    for spelling in model, re.sub("^(QUADRO)?(RTX)?", "", model), f"RTX{model}", f"GTX{model}":
        if spelling in _ARCHITECTURES:
            return _ARCHITECTURES[spelling]
    raise ValueError(
        f"the GPU {name!r} is unknown or ambiguous: give --capability X.Y, as `blocksieve doctor` shows it, "
        "or for AMD a gfx name, as in --gpu gfx1100"
    )
