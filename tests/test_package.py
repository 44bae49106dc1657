import ast
import subprocess
import sys
from pathlib import Path

import refvae

ROOT = Path(refvae.__file__).parent
# A module imports only from its own line and those below it.
LAYERS = [
    "__main__ cli plots public",
    "lessons",
    "auditing verifying",
    "adapters",
    "measuring",
    "judging",
    "recording",
    "checks strategies",
    "training evaluation",
    "exact",
    "procedure",
    "operations",
    "distributions networks data",
    "layout special errors support",
]
RANK = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}


def imported(path):
    """The places in the package that a file imports from, in any spelling."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("refvae.")} - {"__version__"}


def test_imports_point_one_way():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for other in imported(path):
            assert RANK[other] >= RANK[own], f"{path} imports {other}"
            assert (own, other) not in {("measuring", "training"), ("judging", "recording")}


def test_the_top_of_the_package_is_small_and_the_tests_mirror_it():
    assert len(list(ROOT.glob("*.py"))) <= 12
    tested = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert tested <= {path.parent.name for path in ROOT.glob("*/__init__.py")}


def test_importing_loads_no_extra_and_not_even_scipy():
    code = "import sys, refvae.cli; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "jax", "matplotlib", "hypothesis", "mpmath", "pytest", "scipy", "pooch"} & set(loaded)


def test_every_public_name_is_there_and_in_the_manual():
    manual = (Path(__file__).parents[1] / "notes" / "api.md").read_text("utf-8")
    assert [name for name in refvae.__all__ if not getattr(refvae, name) or f"`{name}`" not in manual] == []
    assert not hasattr(refvae, "absent")


def test_a_models_settings_are_read_only_to_save_it():
    readers = {path.name for path in ROOT.rglob("*.py") if "model.settings" in path.read_text("utf-8")}
    assert readers == {"storage.py", "vectors.py"}
