"""Each layer uses only those above it, and an optional library is imported only by the code that serves it."""

import ast
import re

from support.checkout import HEADER, ROOT, run_python

SOURCES = ROOT / "src"
PACKAGE = ROOT / "python" / "blocksieve"
TRANSLATION = ("block_sparse_attn", "block_sparse_attn_cuda")
SPADE = ("spade", "spade_hy", "spade_utils")

# The folders of src/ that each may include, besides itself and the public header.
NATIVE_LAYERS = {
    "core": (),
    "select": ("core",),
    "video": ("core", "select"),
    "cpu": ("core", "select"),
    "cuda/common": ("core",),
    "cuda/select": ("core", "select", "cuda/common"),
    "cuda/sm80": ("core", "cuda/common"),
    "cuda/sm90": ("core", "cuda/common"),
    "api": ("core", "select", "video", "cpu", "cuda/common", "cuda/select", "cuda/sm80", "cuda/sm90"),
}
# The modules and packages that may import each library.
OPTIONAL_LIBRARIES = {
    "torch": {
        "_torch_ops/",
        "torch_backend/",
        "_fallback.py",
        "_flex/",
        "_stand_ins.py",
        "arrays/torch_kind.py",
        "arrays/torch_state.py",
        "distributed.py",
        "integrations/",
    },
    "cupy": {"arrays/cupy_kind.py"},
    "matplotlib": {"_plot.py", "integrations/report_plot.py"},
    "rich": {"integrations/report_table.py"},
    "diffusers": {"integrations/diffusers/"},
    "transformers": {"integrations/transformers/"},
    "safetensors": set(),
}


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


def test_only_the_cuda_layers_need_the_toolkit():
    files = native_files()

    def needs_toolkit(name):
        if name not in files:
            return name.startswith(("cuda", "cub/"))
        return name.endswith((".cu", ".cuh")) or any(map(needs_toolkit, includes(files[name])))

    assert needs_toolkit("cuda/common/runtime.cpp")
    assert [name for name in files if not name.startswith("cuda/") and needs_toolkit(name)] == []


def imports(node):
    """The dotted names that a module imports anywhere, but for those that only the type checker sees."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import would escape these tests"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def library_modules_that_import(prefix):
    """Among all but the command line's."""
    modules = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {
        name
        for name, path in modules.items()
        if not name.startswith("cli/")
        and any(f"{imported}.".startswith(f"{prefix}.") for imported in imports(ast.parse(path.read_text())))
    }


def test_the_library_does_not_use_the_command_line():
    assert library_modules_that_import("blocksieve.cli") == {"__main__.py"}


def test_optional_libraries_stay_in_their_modules():
    for library, places in OPTIONAL_LIBRARIES.items():
        modules = library_modules_that_import(library)
        assert {next((place for place in places if name.startswith(place)), name) for name in modules} == places


def test_the_torch_back_end_calls_no_native_code():
    for layer in "_calls", "_dispatch", "_attention", "_select", "_mask", "_torch_ops":
        assert not [name for name in library_modules_that_import(f"blocksieve.{layer}") if "torch_backend/" in name]


def test_the_translation_uses_only_public_names_the_backward_operator_and_torch():
    assert {name for package in TRANSLATION for name in library_modules_that_import(package)} == set()
    paths = [path for package in TRANSLATION for path in (ROOT / "python" / package).rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    imported = {name for tree in trees.values() for name in imports(tree)}
    standard = {"__future__", "collections", "contextlib", "dataclasses", "math", "os", "re", "types", "typing"}
    assert {name.partition(".")[0] for name in imported} - standard == {*TRANSLATION, "blocksieve", "torch"}
    del trees[ROOT / "python" / "block_sparse_attn" / "_gradients.py"]  # It spells the operator's arguments.
    imported = {name for tree in trees.values() for name in imports(tree)}
    assert {name for name in imported if name.startswith("blocksieve.")} == {"blocksieve.arrays.is_traced"}
    used = {name for tree in trees.values() for name in re.findall(r"\b(?:bs|blocksieve)\.(_\w+)", ast.unparse(tree))}
    assert used == set()


def test_spade_uses_only_public_names_the_stages_and_torch():
    assert {name for package in SPADE for name in library_modules_that_import(package)} == set()
    trees = [ast.parse(path.read_text()) for package in SPADE for path in (ROOT / "python" / package).rglob("*.py")]
    imported = {name for tree in trees for name in imports(tree)}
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
