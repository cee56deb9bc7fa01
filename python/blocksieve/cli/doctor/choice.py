"""Says from the facts which back end will run on each device, and why no other will. It looks at no machine."""

from __future__ import annotations

import re
from dataclasses import dataclass

from blocksieve.cli.common.driver import version_numbers
from blocksieve.cli.doctor.facts import Facts
from blocksieve.cli.doctor.probes import Torch

GPU_BACKENDS = "sm90", "sm80"


@dataclass(frozen=True)
class Choice:
    device: str
    backend: str | None
    others: dict[str, str]  # why each of them will not run


def choices(facts: Facts) -> list[Choice]:
    torch_devices = facts.torch["devices"] if facts.torch else {}
    nvidia = [f"cuda:{index}" for index in range(len(facts.driver["gpus"]))]
    return [_choice(facts, device) for device in dict.fromkeys(["cpu", *nvidia, *torch_devices])]


def _choice(facts: Facts, device: str) -> Choice:
    is_nvidia = device.startswith("cuda") and bool(facts.driver["gpus"])
    unusable = facts.gpu_refusal if is_nvidia and facts.gpu_refusal else "it does not serve this kind of GPU"
    reasons = dict.fromkeys(GPU_BACKENDS, "this build is CPU-only")
    reasons.update(facts.objections.get(device) or dict.fromkeys(facts.built_backends, unusable))
    if device != "cpu":
        reasons["cpu"] = "the tensors are on a GPU"
    for test in facts.self_tests:
        # Only a call tells that a build has no kernel that this GPU and driver can load.
        if test["device"] == device and test["backend"] and (test["failure"] or "").startswith("UnsupportedError"):
            reasons[test["backend"]] = str(test["failure"]).partition(": ")[2]
    reasons["torch"] = _torch_objection(facts, device)
    chosen = next((name for name, reason in reasons.items() if not reason), None)
    others = {name: reason or f"{chosen} is faster" for name, reason in reasons.items() if name != chosen}
    return Choice(device, chosen, others)


def _torch_objection(facts: Facts, device: str) -> str:
    if facts.torch is None:
        return "torch is not installed"
    if facts.torch["error"]:
        return "torch is broken"
    if device != "cpu" and device not in facts.torch["devices"]:
        return "torch cannot use this GPU"
    capabilities = {f"cuda:{index}": gpu["capability"] for index, gpu in enumerate(facts.driver["gpus"])}
    if device in capabilities and not has_code(facts.torch, capabilities[device]):
        return "torch has no code for this GPU"
    return ""


def has_code(torch: Torch, capability: str) -> bool:
    """Machine code serves later GPUs of its major version, and PTX all later ones, unless its name ends in a or f."""
    gpu = version_numbers(capability)
    targets = re.findall(r"\b(sm|compute)_([0-9]+)([0-9])([af]?)\b", " ".join(torch["architectures"]))
    for kind, major, minor, suffix in targets:
        target = int(major), int(minor)
        in_reach = target[0] == gpu[0] or (kind == "compute" and not suffix)
        if target == gpu or (target < gpu and in_reach and suffix != "a"):
            return True
    return not targets
