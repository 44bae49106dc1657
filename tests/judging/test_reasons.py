"""Every reason is a listed one, and refvae's own troubles are called that."""

import ast
import importlib
from pathlib import Path

import pytest

import refvae
from refvae.judging.catalogue import FAULTS, LIMITS, PARTS, REASONS, UNLISTED

SOURCES = [path for path in Path(refvae.__file__).parent.rglob("*.py") if path.name != "catalogue.py"]
MEASURING = {"sample": "measure_sample", "kl": "measure_kl", "likelihood": "likelihood_readings", "balance": "_balance"}


@pytest.fixture(scope="module")
def nodes():
    return [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8")))]


def ids_in(node):
    """The strings that this expression can be, if it spells them out."""
    if isinstance(node, ast.IfExp):
        return ids_in(node.body) | ids_in(node.orelse)
    return {node.value} if isinstance(node, ast.Constant) else set()


@pytest.mark.parametrize(
    ("makers", "listed"),
    [({"Gap", "Doubt", "Unmeasurable", "cannot_tell"}, REASONS), ({"Fault"}, FAULTS), ({"Limit"}, LIMITS)],
)
def test_each_id_that_is_raised_is_listed_and_each_that_is_listed_is_used(nodes, makers, listed):
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in makers]
    raised = {name for call in calls if call.args for name in ids_in(call.args[0])}
    assert raised and raised - listed.keys() == set()
    assert listed.keys() - {name for node in nodes for name in ids_in(node)} - {UNLISTED} == set()


def test_only_listed_faults_of_known_parts_are_masked():
    masked = {each for entry in FAULTS.values() for each in entry.masks}
    assert masked <= {f"{part}: {cause}" for part in PARTS for cause in FAULTS}


@pytest.fixture
def audit_with(monkeypatch):
    """Audits a right PyTorch VAE, with a function of refvae's replaced by one that does something else."""
    small = importlib.import_module("tests.measuring.step.small")  # it skips the test if there is no PyTorch

    def audit(function, planted):
        target = function if "." in function else f"refvae.measuring.step.measure.{function}"
        monkeypatch.setattr(target, lambda *args, **options: planted())
        return small.audit()

    return audit


@pytest.mark.parametrize(
    ("part", "function"), [*MEASURING.items(), ("sample", "roles_of"), ("kl", "refvae.auditing.judge")]
)
def test_a_crash_is_called_a_bug_and_is_an_error_under_test(audit_with, part, function):
    with pytest.warns(RuntimeWarning, match="refvae has a bug"):
        report = audit_with(function, lambda: 1 / 0)
    assert (report.verdict, report.reasons[part]) == ("inconclusive", "bug")
    assert "no fault of your code. Please report it: ZeroDivisionError" in str(report)
    with pytest.raises(RuntimeWarning, match="refvae has a bug"):
        audit_with(function, lambda: 1 / 0)


@pytest.mark.parametrize(("part", "function"), [*MEASURING.items(), ("sample", "roles_of")])
def test_running_out_of_memory_is_called_that(audit_with, part, function):
    def run_out():
        raise MemoryError

    report = audit_with(function, run_out)
    assert (report.verdict, report.reasons[part]) == ("inconclusive", "out-of-memory")


def test_so_is_pytorchs_refusal_to_allocate_during_a_replay(audit_with):
    torch = pytest.importorskip("torch")
    report = audit_with("refvae.recording.replay.Program._compute", lambda: torch.empty(2**60, dtype=torch.uint8))
    assert report.verdict == "inconclusive"
    assert report.reasons["sample"] == report.reasons["likelihood"] == "out-of-memory"
