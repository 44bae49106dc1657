import json
import os
import subprocess
import sys
import time

import psutil
import pytest

pytest.importorskip("torch")

SCRIPT = """
import atexit, os, pathlib, subprocess, sys
import torch
from torch import nn
from helper import WIDTH

def note_worker(number):
    pathlib.Path(f"worker-{os.getpid()}").touch()

def train(rank=0):
    torch.manual_seed(0)
    net = nn.ModuleDict({"heads": nn.Linear(WIDTH, 6), "out": nn.Linear(3, WIDTH)})
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    workers = 2 * ("--workers" in sys.argv)
    loader = torch.utils.data.DataLoader(torch.rand(70, WIDTH), 17, num_workers=workers, worker_init_fn=note_worker)
    if workers:
        detached = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
        pathlib.Path(f"worker-{detached.pid}").touch()
    try:
        for x in loader:
            mu, log_var = net.heads(x).chunk(2, 1)
            z = mu + (log_var / 2).exp() * torch.randn_like(mu)
            error = nn.functional.binary_cross_entropy_with_logits(net.out(z), x, reduction="sum")
            kl = (mu**2 + log_var.exp() - log_var - 1).sum() / 2
            loss = error + float(sys.argv[1]) * kl
            print("loss", loss.item())
            loss.backward()
            optimizer.step()
    finally:
        pathlib.Path("checkpoint").write_text("overwritten")

if __name__ == "__main__":
    atexit.register(pathlib.Path("checkpoint").write_text, "overwritten")
    torch.multiprocessing.spawn(train) if "--spawn" in sys.argv else train()
"""


@pytest.fixture
def audit(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("WIDTH = 23")
    (tmp_path / "checkpoint").write_text("precious")

    def run(*arguments):
        command = [sys.executable, "-m", "refvae", "audit", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_right_script_passes_and_nothing_of_it_runs_on(audit, tmp_path):
    done = audit("--json", "--beta", "4", "train.py", "4", "--workers", "--strict")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["kl_weight"]) == (0, "pass", 4)
    assert done.stderr.count("loss") == 1
    assert (tmp_path / "checkpoint").read_text() == "precious"
    workers = [int(path.name.split("-")[1]) for path in tmp_path.glob("worker-*")]
    deadline = time.monotonic() + 10
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert not any(map(is_running, workers))


@pytest.mark.parametrize("arguments", [["--json"], ["--spawn"]])
def test_a_wrong_script_fails_at_its_line(audit, tmp_path, arguments):
    done = audit("train.py", str(1 / 3), *arguments)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("FAIL  train.py:25   loss = error + float(sys.argv[1]) * kl")
    assert "kl-averaged" in done.stdout
    assert (tmp_path / "checkpoint").read_text() == "precious"


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ("print(1)", 3, "without a backward pass"),
        ("1 / 0", 2, "ZeroDivisionError"),
        ("import jax; open('checkpoint', 'w')", 2, "call refvae.audit"),
        (None, 2, "is not a file"),
    ],
)
def test_scripts_without_a_step(audit, tmp_path, script, status, message):
    if script:
        (tmp_path / "other.py").write_text(script + os.linesep)
    done = audit("other.py")
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert (tmp_path / "checkpoint").read_text() == "precious"
