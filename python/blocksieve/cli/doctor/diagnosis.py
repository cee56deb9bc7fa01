"""Says from the facts what is wrong, and how to mend it. It looks at no machine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from blocksieve.cli.common.driver import NO_DEVICE, version_numbers
from blocksieve.cli.doctor.choice import GPU_BACKENDS, has_code
from blocksieve.cli.doctor.facts import Facts

REINSTALL = "`pip install --force-reinstall --no-deps` on the Blocksieve wheel or source that you installed"

_OLDEST_GPU = 8, 0
_OLDEST_TORCH = 2, 4
_OLDEST_CUDA = 12
# The first driver for each major version of CUDA.
_DRIVERS = {11: 450, 12: 525, 13: 580}
_RESTART = "Restart the machine, as an update of the driver requires; if that fails, reinstall the NVIDIA driver."
_DRIVER_REMEDIES = {
    34: "The toolkit's stub stands in for the driver: take its stubs folder out of LD_LIBRARY_PATH.",
    NO_DEVICE: "Check that nvidia-smi lists the GPU. A container must be given it, as by `docker run --gpus all`.",
    802: "Start nvidia-fabricmanager, of the same version as the driver.",
    804: "Remove the cuda-compat package, which does not serve this GPU, or take its folder out of LD_LIBRARY_PATH.",
}
_GET_KERNELS = "Install a wheel from tools/build-wheel, or build again on this machine with nvcc on the PATH"


@dataclass(frozen=True)
class Problem:
    code: str
    problem: str
    remedy: str


def problems(facts: Facts) -> list[Problem]:
    found = [*_driver(facts), *_build(facts), *_torch(facts), *_packages(facts)]
    if facts.cpu_error:
        found.append(Problem("bad-setting", facts.cpu_error, "Unset that variable, or correct it."))
    return [*found, *_self_tests(facts, explained={problem.code for problem in found})]


def _driver_for(cuda: int) -> str:
    return f"{_DRIVERS[cuda]} or later" if cuda in _DRIVERS else f"one for CUDA {cuda}"


def _driver(facts: Facts) -> Iterator[Problem]:
    driver = facts.driver
    if not driver["installed"]:
        if facts.nvidia_on_bus:
            remedy = f"Install NVIDIA's driver, {_driver_for(_OLDEST_CUDA)}. A container must also be given the GPU."
            yield Problem("no-driver", "The machine has an NVIDIA GPU, but no driver for it.", remedy)
    elif driver["status"] == NO_DEVICE and (visible := facts.settings.get("CUDA_VISIBLE_DEVICES")) is not None:
        remedy = "Unset it, or set it to a GPU's number."
        yield Problem("gpus-hidden", f"The driver shows no GPU, and CUDA_VISIBLE_DEVICES is {visible!r}.", remedy)
    elif driver["error"]:
        remedy = _DRIVER_REMEDIES.get(driver["status"], _RESTART)
        yield Problem("driver-broken", f"The NVIDIA driver does not start: {driver['error']}.", remedy)
    elif driver["cuda"] and any(version_numbers(gpu["capability"]) >= _OLDEST_GPU for gpu in driver["gpus"]):
        major, refusal = version_numbers(driver["cuda"])[0], facts.gpu_refusal or ""
        problem = f"The NVIDIA driver, for CUDA {driver['cuda']}, is too old for Blocksieve's kernels."
        if major < _OLDEST_CUDA:
            yield Problem("driver-too-old", problem, f"Update it to {_driver_for(_OLDEST_CUDA)}.")
        elif "driver version is insufficient" in refusal:  # Within a major version, the runtime takes any driver.
            remedy = f"Update it to {_driver_for(major + 1)}, or install a wheel for CUDA 12 from tools/build-wheel."
            yield Problem("driver-too-old", problem, remedy)
        elif refusal and _has_kernels(facts):
            yield Problem("driver-broken", f"Blocksieve cannot start CUDA: {refusal}.", _RESTART)


def _has_kernels(facts: Facts) -> bool:
    return not set(GPU_BACKENDS).isdisjoint(facts.built_backends)


def _build(facts: Facts) -> Iterator[Problem]:
    for name, capability in _models(facts):
        if version_numbers(capability) < _OLDEST_GPU:
            problem = f"The {name} has compute capability {capability}, and the fast kernels need 8.0."
            yield Problem("gpu-too-old", problem, "Pass torch tensors: the slower back end 'torch' serves this GPU.")
        elif not _has_kernels(facts):
            problem = f"This build of Blocksieve is CPU-only, so it has no kernels for the {name}."
            yield Problem("cpu-only-build", problem, f"{_GET_KERNELS}.")


def _models(facts: Facts) -> list[tuple[str, str]]:
    """Eight GPUs of one kind have a problem once."""
    return list(dict.fromkeys((gpu["name"], gpu["capability"]) for gpu in facts.driver["gpus"]))


def _torch(facts: Facts) -> Iterator[Problem]:
    if (torch := facts.torch) is None:
        return
    if torch["version"] is None:
        remedy = "Run `pip uninstall torch` and install it again. NumPy arrays work without it."
        yield Problem("torch-broken", f"torch is installed but does not load: {torch['error']}", remedy)
        return
    this = f"torch {torch['version']}"
    if version_numbers(torch["version"]) < _OLDEST_TORCH:
        yield Problem("torch-too-old", f"{this} is too old.", "Install torch {}.{} or later.".format(*_OLDEST_TORCH))
    if not (models := _models(facts)):
        return
    name, capability = models[0]
    remedy = _torch_remedy(facts, capability)
    if torch["cuda"] is None:
        yield Problem("torch-without-cuda", f"{this} was built without CUDA, so it cannot use the {name}.", remedy)
    elif torch["devices"]:
        for name, capability in models:
            if not has_code(torch, capability):
                built = " ".join(torch["architectures"])
                problem = f"{this} has no code for the {name}, of compute capability {capability}; it has {built}."
                yield Problem("torch-without-code", problem, _torch_remedy(facts, capability))
    elif (needed := version_numbers(torch["cuda"])[0]) > version_numbers(facts.driver["cuda"] or "0")[0]:
        problem = f"The NVIDIA driver, for CUDA {facts.driver['cuda']}, is too old for {this} (CUDA {torch['cuda']})."
        yield Problem("driver-too-old-for-torch", problem, f"Update it to {_driver_for(needed)}. Or: {remedy}")
    else:
        yield Problem("torch-without-gpu", f"{this} cannot use the {name}, which the driver shows.", remedy)


def _torch_remedy(facts: Facts, capability: str) -> str:
    if version_numbers(capability) >= (10, 0):
        cuda = "12.8 or later"
    elif version_numbers(capability) < (7, 5):
        cuda = "12.6 or earlier"  # Later builds leave these GPUs out.
    else:
        cuda = f"{version_numbers(facts.driver['cuda'] or '12')[0]}.x"
    return f"Run `pip uninstall torch`, and install a build for CUDA {cuda} from PyTorch's own index."


def _packages(facts: Facts) -> Iterator[Problem]:
    owned: dict[str, list[str]] = {}
    missing = []
    for name, package in facts.packages.items():
        for owner in package["other_owners"]:
            owned.setdefault(owner, []).append(name)
        if package["other_owners"] or package["beside_blocksieve"]:
            continue
        if package["location"] is None:
            missing.append(name)
        else:
            problem = f"`import {name}` loads {package['location']}, which is not Blocksieve's."
            yield Problem("package-shadowed", problem, "Rename it, or take its folder off Python's path.")
    for owner, names in owned.items():
        problem = f"The distribution {owner} also owns {' and '.join(names)}, so an import may load its code."
        remedy = (
            f"Run `pip uninstall {owner}`, which may delete files of both, and then {REINSTALL}. "
            "If you need both, give each its own environment."
        )
        yield Problem("package-conflict", problem, remedy)
    if missing:
        problem = f"Blocksieve's {' and '.join(missing)} cannot be found, as when an earlier owner was uninstalled."
        yield Problem("package-missing", problem, f"Run {REINSTALL}.")


def _self_tests(facts: Facts, explained: set[str]) -> Iterator[Problem]:
    for test in facts.self_tests:
        if (failure := test["failure"]) is None:
            continue
        if test["device"] == "cpu" and facts.cpu_error:
            remedy = "Correct the variable that is named above."
        elif test["arrays"] == "torch" and explained & {"torch-without-code", "torch-too-old"}:
            remedy = "Replace torch, as described above."
        elif "no kernels for this GPU" in failure:
            remedy = f"{_GET_KERNELS} and with TORCH_CUDA_ARCH_LIST and BLOCK_SPARSE_ATTN_CUDA_ARCHS unset."
        elif "unsupported toolchain" in failure:
            remedy = "Update the NVIDIA driver: it is too old to compile this build's PTX for this GPU."
        elif "out of memory" in failure.lower():
            remedy = "Free some of the device's memory, and try again."
        elif test["arrays"] == "torch" and "numpy" in failure.lower():
            remedy = "Install a torch and a NumPy that were made for each other."
        else:
            remedy = f"Run {REINSTALL}. If it fails again, report it with the output of `blocksieve doctor --json`."
        where = f"{test['device']} with {test['arrays']} arrays" + (f" ({test['backend']})" if test["backend"] else "")
        yield Problem("self-test-failed", f"The self-test failed on {where}: {failure}", remedy)
