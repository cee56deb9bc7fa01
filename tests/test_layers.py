"""Each layer uses only those below it, and an optional library is imported only by the code that serves it."""

import ast
import functools
import graphlib
import re

import pytest

from support.checkout import HEADER, ROOT, run_python

SOURCES = ROOT / "src"
PACKAGES = ROOT / "python"
TRANSLATION = ("block_sparse_attn", "block_sparse_attn_cuda")
SPADE = ("spade", "spade_hy", "spade_utils")

GPU_BASE = "core", "cuda/warp", "cuda/runtime", "cuda/common"
# The folders of src/ that each may include, besides itself and the public header.
NATIVE_LAYERS = {
    "core": (),
    "select": ("core",),
    "video/stages": ("core", "select"),
    "video": ("core", "select", "video/stages"),
    "cpu": ("core", "select", "video/stages", "video"),
    "cuda/warp": (),
    "cuda/runtime": ("core", "cuda/warp"),
    "cuda/common": ("core", "cuda/warp", "cuda/runtime"),
    "cuda/select": (*GPU_BASE, "select"),
    "cuda/video": (*GPU_BASE, "video/stages", "video", "cuda/select"),
    "cuda/sm80": GPU_BASE,
    "cuda/sm90": (*GPU_BASE, "cuda/sm80"),
    "cuda/layouts": ("cuda/common", "cuda/select", "cuda/video", "cuda/sm80", "cuda/sm90"),
    "api": (
        "core",
        "select",
        "video/stages",
        "video",
        "cpu",
        "cuda/runtime",
        "cuda/select",
        "cuda/video",
        "cuda/sm80",
        "cuda/sm90",
    ),
}
# The layers of the package blocksieve, lowest first. Those in one row do not use each other.
PYTHON_LAYERS = (
    ("_abi", "_files"),
    ("arrays",),
    ("_types",),
    ("_arguments",),
    ("_backends.__init__", "_backends.interface"),
    ("_backends.native", "_backends.torch"),
    ("_dispatch",),
    ("_torch_ops",),
    ("_api",),
    ("integrations",),
    ("__init__",),
    ("distributed",),
    ("cli.common",),
    ("cli.run", "cli.bench", "cli.compare", "cli.doctor", "cli.stack"),
    ("cli.demo",),
    ("cli.__init__",),
    ("__main__",),
)
# Where each may be imported, outside the command line.
OPTIONAL_LIBRARIES = {
    "torch": {
        "arrays.torch_kind",
        "arrays.torch_private",
        "arrays.torch_state",
        "_backends.native.validation",
        "_backends.torch",
        "_torch_ops",
        "_api.flex",
        "_api.sdpa",
        "integrations",
        "distributed",
    },
    "cupy": {"arrays.cupy_kind"},
    "matplotlib": {"_api.plot", "integrations.report.plot"},
    "rich": {"integrations.report.table"},
    "diffusers": set(),
    "transformers": {"integrations.transformers"},
    "safetensors": {"integrations.saving.call_file"},
    "xfuser": {"integrations.routes.xdit"},
}
# The only modules that may import by a name that these tests cannot see.
DYNAMIC_IMPORTERS = {"blocksieve.cli.common.outputs", "blocksieve.cli.doctor.isolation"}


def includes(path):
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)


def layer_of(name):
    return next((layer for layer in NATIVE_LAYERS if name.startswith(f"{layer}/")), None)


def native_files():
    files = {path.relative_to(SOURCES).as_posix(): path for path in SOURCES.rglob("*.*") if path.suffix != ".txt"}
    assert {layer_of(name) for name in files} == set(NATIVE_LAYERS), "every file is in a layer, and no layer is empty"
    return files


def test_native_layers():
    assert set(includes(HEADER)) == {"stddef.h", "stdint.h"}
    wrong = [
        f"{name} includes {included}"
        for name, path in native_files().items()
        for included in includes(path)
        if ".." in included or layer_of(included) not in (None, layer_of(name), *NATIVE_LAYERS[layer_of(name)])
    ]
    assert wrong == []


def test_host_code_includes_no_device_code():
    """So that any system's C++ compiler can build it, around kernels that nvcc compiled elsewhere."""
    host = {name: path for name, path in native_files().items() if path.suffix in (".cpp", ".hpp")}
    assert [name for name, path in host.items() if any(one.endswith((".cu", ".cuh")) for one in includes(path))] == []


def test_only_the_cuda_layers_need_the_toolkit():
    files = native_files()

    def needs_toolkit(name):
        if name not in files:
            return name.startswith(("cuda", "cub/"))
        return name.endswith((".cu", ".cuh")) or any(map(needs_toolkit, includes(files[name])))

    assert needs_toolkit("cuda/runtime/launch.cpp")
    assert [name for name in files if not name.startswith("cuda/") and needs_toolkit(name)] == []


@functools.cache
def modules():
    """The syntax of each module in python/, by its dotted name. That of a package ends in `.__init__`."""
    paths = {".".join(path.relative_to(PACKAGES).with_suffix("").parts): path for path in PACKAGES.rglob("*.py")}
    return {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in paths.items()}


def is_in(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def modules_in(*packages):
    return [name for name in modules() if is_in(name, *packages)]


def imports_under(node, with_types):
    """The dotted names that are imported anywhere, in functions too; and if asked, those for the type checker."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import would escape these tests"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    else:
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if is_for_types and not with_types else ast.iter_child_nodes(node):
            yield from imports_under(child, with_types)


@functools.cache
def imported_names(tree, with_types=False):
    return list(imports_under(tree, with_types))


def names_imported_by(*packages):
    return {imported for name in modules_in(*packages) for imported in imported_names(modules()[name])}


def uses(module, with_types=False):
    """Those of our modules that this one's imports run. The packages around it have started before it."""
    used = set()
    for imported in imported_names(modules()[module], with_types):
        parts = imported.split(".")
        prefixes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        ours = [name for prefix in prefixes for name in (prefix, f"{prefix}.__init__") if name in modules()]
        used.update(name for name in ours[:-1] if not is_in(module, name.removesuffix(".__init__")))
        used.update(ours[-1:])
    return used - {module}


def place_of(module):
    """Its height and its layer, or None."""
    places = ((height, layer) for height, row in enumerate(PYTHON_LAYERS) for layer in row)
    return next((place for place in places if is_in(module, f"blocksieve.{place[1]}")), None)


def test_every_module_is_in_a_layer_and_no_layer_is_empty():
    assert [name for name in modules_in("blocksieve") if place_of(name) is None] == []
    assert {place_of(name)[1] for name in modules_in("blocksieve")} == {layer for row in PYTHON_LAYERS for layer in row}


def test_imports_only_go_downward():
    wrong = [
        f"{name} imports {used}"
        for name in modules_in("blocksieve")
        for used in uses(name, with_types=True)
        if is_in(used, "blocksieve") and place_of(used) != place_of(name) and place_of(used)[0] >= place_of(name)[0]
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    try:
        graphlib.TopologicalSorter({name: uses(name) for name in modules()}).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_import_is_hidden_from_these_tests():
    hiding = {name for name, tree in modules().items() if re.search(r"import_module|__import__", ast.unparse(tree))}
    assert hiding == DYNAMIC_IMPORTERS


def test_the_torch_back_end_reaches_no_native_code():
    ways = {name: name for name in modules_in("blocksieve._backends.torch")}
    for name in (reached := list(ways)):
        for used in uses(name) - set(ways):
            ways[used] = f"{ways[name]} imports {used}"
            reached.append(used)
    assert "blocksieve._abi.header" in ways
    loaders = [name for name, tree in modules().items() if "CDLL" in ast.unparse(tree)]
    assert "blocksieve._abi.library" in loaders
    assert [ways[name] for name in loaders if name in ways] == []


def test_only_dispatch_holds_the_back_ends():
    for backend in "native", "torch":
        users = {name for name in modules() if f"blocksieve._backends.{backend}.backend" in uses(name)}
        assert users == {"blocksieve._dispatch"}


def test_torchs_private_names_stay_in_one_module():
    def is_private(node):
        return (
            isinstance(node, ast.Attribute)
            and re.match("_[^_]", node.attr)
            and re.match(r"(imported_)?torch\b", ast.unparse(node.value))
        )

    users = {name for name, tree in modules().items() if any(map(is_private, ast.walk(tree)))}
    assert users == {"blocksieve.arrays.torch_private"}


def test_optional_libraries_stay_in_their_modules():
    names = [name for name in modules_in("blocksieve") if not is_in(name, "blocksieve.cli")]
    for library, places in OPTIONAL_LIBRARIES.items():
        users = [
            name for name in names if any(is_in(imported, library) for imported in imported_names(modules()[name]))
        ]
        assert {
            next((place for place in places if is_in(name, f"blocksieve.{place}")), name) for name in users
        } == places


def test_blocksieve_does_not_use_the_packages_that_are_built_on_it():
    assert [name for name in names_imported_by("blocksieve") if is_in(name, *TRANSLATION, *SPADE)] == []


def test_the_translation_uses_only_public_names_the_backward_operator_and_torch():
    standard = {"__future__", "collections", "contextlib", "dataclasses", "math", "os", "re", "types", "typing"}
    libraries = {name.partition(".")[0] for name in names_imported_by(*TRANSLATION)}
    assert libraries - standard == {*TRANSLATION, "blocksieve", "torch"}
    others = set(modules_in(*TRANSLATION)) - {"block_sparse_attn._gradients"}  # It spells the operator's arguments.
    inner = {name for name in names_imported_by(*others) if name.startswith("blocksieve.")}
    assert inner == {"blocksieve.arrays.is_traced", "blocksieve.arrays.may_autocast"}
    assert [name for name in others if re.search(r"\b(bs|blocksieve)\._\w", ast.unparse(modules()[name]))] == []


def test_spade_uses_only_public_names_the_stages_and_torch():
    imported = names_imported_by(*SPADE)
    standard = {"__future__", "collections", "dataclasses", "functools", "math", "numbers", "os", "time", "typing"}
    standard.add("warnings")
    assert {name.partition(".")[0] for name in imported} - standard == {"spade", "spade_utils", "blocksieve", "torch"}
    inner = {name for name in imported if name.startswith("blocksieve.")}
    assert inner == {"blocksieve._api.stages", "blocksieve.arrays.wants_gradient"}


def test_importing_spade_and_building_an_engine_are_silent_and_leave_the_gpu_alone():
    program = """
import sys
import block_sparse_attn, spade, spade_hy, spade_utils, torch
from spade.core import SparseHeadConfig
from spade.engine import SparseAttnEngine, SparseExecutorTable

table = SparseExecutorTable()
table.register_config(SparseHeadConfig((16, 45, 80), 128, (1, 8, 8), (1, 8, 8), 40, 5))
SparseAttnEngine(table, print, 50, 2, 40, 40, (16, 45, 80), backend="cuda", is_record_sparse_rate=True)
print(torch.cuda.is_initialized(), "torch._dynamo" in sys.modules)
"""
    assert run_python("-c", program) == "False False\n"


def test_importing_the_translation_is_silent_and_leaves_the_gpu_alone():
    program = """
import sys
import block_sparse_attn, block_sparse_attn_cuda, torch

print(torch.cuda.is_initialized(), {"torch._dynamo", "torch.utils.benchmark"} & set(sys.modules))
"""
    assert run_python("-c", program) == "False set()\n"


def test_numpy_callers_load_no_optional_library():
    program = """
import sys
import numpy as np
import blocksieve as bs

q = np.ones((1, 1, 200, 8), np.float32)
mask = bs.BlockMask.from_dense(bs.select(q, q).to_dense(), (128, 64))
bs.attention(q, q, q, mask, key_lengths=[100]), bs.backends(q), mask.density()
starts, packed = np.array([0, 200]), q[0].swapaxes(0, 1)
bs.varlen_attention(packed, packed, packed, starts, starts, 200, 200, window=(9, 9), streaming=bs.Streaming([1], 2))
print(*sys.modules)
"""
    loaded = set(run_python("-c", program).split())
    assert "blocksieve.arrays.numpy_kind" in loaded
    assert loaded & set(OPTIONAL_LIBRARIES) == set()
