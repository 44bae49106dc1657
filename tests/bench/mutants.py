"""The test suite's own power: python -m tests.bench.mutants [--of core|judge] [--every N] [FILE ...]

Makes one small change at a time to a copy of the core, or of the judge (an operator, a number, a comparison, a
condition, a dropped sign, function or statement), runs its tests, and lists the changes that none noticed. Needs fork.
"""

import argparse
import ast
import copy
import hashlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
CORE = ["special.py", "distributions/[!_]*.py", "networks.py", "procedure/model.py", "procedure/[eo]*.py"]
TESTS = ["procedure", "distributions", "checks/test_hypotheses.py"]
SUITES = {  # the files to change, and their tests
    "core": (CORE, TESTS),
    "judge": (["judging/[!_]*.py"], [f"judging/test_{name}.py" for name in ("parts", "balance", "verdicts")]),
}
SWAPS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.FloorDiv: ast.Mult, ast.Pow: ast.Mult,
    ast.BitOr: ast.BitAnd, ast.BitAnd: ast.BitOr, ast.And: ast.Or, ast.Or: ast.And, ast.Lt: ast.LtE, ast.LtE: ast.Lt,
    ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}  # fmt: skip
FUNCTIONS = {
    "expm1": "exp",
    "log1p": "log",
    "exp": "expm1",
    "abs": "positive",
    "maximum": "minimum",
    "any": "all",
    "all": "any",
    "sum": "mean",
    "mean": "sum",
}


def changes(node):
    """The nodes that could stand in this one's place."""

    def but(**fields):
        changed = copy.copy(node)
        vars(changed).update(fields)
        return changed

    if type(getattr(node, "op", None)) in SWAPS:
        yield but(op=SWAPS[type(node.op)]())
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        yield but(ops=[SWAPS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield but(value=not node.value if isinstance(node.value, bool) else node.value + 1)
    if isinstance(node, ast.Attribute) and node.attr in FUNCTIONS:
        yield but(attr=FUNCTIONS[node.attr])
    if isinstance(node, ast.If | ast.IfExp):
        yield but(test=ast.UnaryOp(ast.Not(), node.test))
    if isinstance(node, ast.Raise | ast.AugAssign) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        yield ast.Pass()


def mutants(node):
    """Change the tree in place, one node at a time, yielding what was done. Annotations do not run, and are left."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns") or "TypeAlias" in ast.dump(
            getattr(node, "annotation", None) or ast.Pass()
        ):
            continue
        holder, places = (value, range(len(value))) if isinstance(value, list) else (vars(node), [field])
        for place in places:
            if isinstance(child := holder[place], ast.AST):
                for holder[place] in changes(child):
                    yield f"{child.lineno}: {ast.unparse(child):.60} → {ast.unparse(holder[place]):.60}".replace(
                        "\n", " "
                    )
                holder[place] = child
                yield from mutants(child)


class Hurry:
    """Runs the latest killers first, and remembers mpmath's answers, which no mutant changes."""

    def __init__(self, killers, folder):
        self.killers, self.folder = killers, folder

    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: -self.killers.get(item.nodeid, 0))
        if "tests.precise" not in sys.modules:
            return
        precise, compute = sys.modules["tests.precise"], sys.modules["tests.precise"].estimate

        def remembered(model, *args, **options):
            key = repr([model, options, list(model.layout.blocks), *(np.asarray(arg).tolist() for arg in args)])
            path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
            if not path.exists():
                np.save(path, np.hstack(compute(model, *args, **options)))
            return np.load(path)[0], np.load(path)[1:]

        precise.estimate = remembered

    def pytest_runtest_logreport(self, report):
        if report.failed:
            (self.folder / "killer").write_text(report.nodeid)
            os._exit(1)


def survives(folder, killers, tests):
    if not (child := os.fork()):
        signal.alarm(600)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        options = ["--assert=plain", "--tb=no", "-p", "no:cacheprovider", "-p", "no:xdist", "-k", "not pytorch_loop"]
        os._exit(pytest.main([*options, *(f"tests/{name}" for name in tests)], [Hurry(killers, folder)]))
    status = os.waitpid(child, 0)[1]
    if status and (folder / "killer").exists():
        killers[(folder / "killer").read_text()] = max(killers.values(), default=0) + 1
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--of", choices=SUITES, default="core")
    parser.add_argument("--every", type=int, default=1, help="try only one mutant in so many")
    parser.add_argument("files", nargs="*")
    options = parser.parse_args()
    patterns, tests = SUITES[options.of]
    turns = itertools.cycle(range(options.every))
    for library in ("scipy.stats", "scipy.integrate", "mpmath", "hypothesis.extra.numpy"):
        __import__(library)  # once, before the forks
    with tempfile.TemporaryDirectory() as scratch:
        folder, killers, tally = Path(scratch), {}, [0, 0]
        for name in ("refvae", "tests"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "setup.cfg", folder)
        os.chdir(folder)
        sys.modules.pop("tests")
        assert survives(folder, killers, tests), f"the tests fail without any mutant: {list(killers)}"
        sys.dont_write_bytecode = True
        for path in (path for pattern in options.files or patterns for path in sorted(Path("refvae").glob(pattern))):
            original = path.read_text("utf-8")
            for cached in path.parent.glob(f"__pycache__/{path.stem}.*"):
                cached.unlink()
            for change in mutants(tree := ast.parse(original)):
                if next(turns):
                    continue
                path.write_text(ast.unparse(tree), "utf-8")
                tally[alive := survives(folder, killers, tests)] += 1
                if alive:
                    print(f"{path}:{change}", flush=True)
            path.write_text(original, "utf-8")
        print(f"{tally[0]} of {sum(tally)} mutants killed")
