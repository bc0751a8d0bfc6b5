"""The rules of docs/architecture.md that `lint-imports` does not check."""

import graphlib
import re
from pathlib import Path

import grimp

import opegym

SOURCE = Path(opegym.__file__).parent
MOST_FILES = 17  # about 15, with __init__.py


def module_name(file):
    return ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_itself_through_others():
    """Imports inside functions, under TYPE_CHECKING and by a module's name in a string all count."""
    graph = grimp.build_graph("opegym", cache_dir=None)
    imports = {module: set(graph.find_modules_directly_imported_by(module)) for module in graph.modules}
    for file in SOURCE.rglob("*.py"):
        module = module_name(file)
        quoted = re.findall(r"""["']([\w.]+):\w+["']|["'](opegym\.[\w.]+)["']""", file.read_text("utf-8"))
        for name in map("".join, quoted):
            named = {other for other in graph.modules if f".{other}".endswith(f".{name}")}
            imports.setdefault(module, set()).update(named - {module})
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle
    assert len(imports) > 100


def test_packages_stay_small():
    sizes = {module_name(init): len(list(init.parent.glob("*.py"))) for init in SOURCE.rglob("__init__.py")}
    assert {package: size for package, size in sizes.items() if size > MOST_FILES} == {}
