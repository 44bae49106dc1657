"""notes/cases.md as a stranger uses it: a Node.js program, two JSON files and the command line."""

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import jsonschema
import pytest

import refvae
from refvae.cli import main
from refvae.distributions import catalogue

PROGRAM = Path(__file__).with_name("vae.js")
needs_node = pytest.mark.skipif(shutil.which("node") is None, reason="Node.js is not installed")


def node(script):
    return shlex.join(["node", str(script)])


def verify(capsys, *args):
    """The exit status and the report of `refvae verify --json`."""
    capsys.readouterr()
    status = main(["verify", "--json", *args])
    out, err = capsys.readouterr()
    assert status in (0, 1), err
    return status, json.loads(out)


def refusal(capsys, *args):
    """The message of a `refvae verify` that must end with status 2."""
    capsys.readouterr()
    assert main(["verify", "--json", *args]) == 2
    return capsys.readouterr().err


def assert_clean_pass(capsys, *args):
    status, report = verify(capsys, "--specified", "--strict", *args)
    assert (status, report["verdict"]) == (0, "pass"), report["explanation"]
    assert (report["stage"], report["causes"], report["limits"]) == (None, [], {})


def write_cases(folder, options=""):
    path = folder / "cases.json"
    assert main(["cases", "--out", str(path), *options.split()]) == 0
    return path


def write_results(folder, text):
    path = folder / "results.json"
    path.write_text(text)
    return str(path)


def assert_valid(capsys, *documents):
    capsys.readouterr()
    assert main(["cases", "--schema"]) == 0
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    for document in documents:
        validator.validate(document)
        assert not validator.is_valid({**document, "cases": [{"name": "empty"}]})


def planted(folder, *replacements):
    """The command that runs a copy of the program with each (old, new) text replaced."""
    source = PROGRAM.read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = folder / "faulty.js"
    path.write_text(source)
    return node(path)


@pytest.fixture(scope="module")
def cases_file(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("cases"))


@pytest.fixture
def cases(cases_file):
    return json.loads(cases_file.read_text())


@pytest.fixture
def results(cases):
    """A results file made of the cases' own expected values."""
    answers = {key: [{"name": c["name"], **c["expected"]} for c in cases[key]] for key in ("cases", "trajectories")}
    return {"format": "refvae-results", "version": 1, "precision": "float64", **answers}


@needs_node
@pytest.mark.parametrize(
    "options",
    [
        "--hidden 5,3 --activation relu",
        "--likelihood gaussian --activation softplus",
        "--likelihood gaussian --decoder-variance 0.25 --decoder-mean sigmoid --hidden none",
    ],
)
def test_the_program_passes_when_run(capsys, options):
    assert_clean_pass(capsys, "--run", node(PROGRAM), *options.split())


@needs_node
@pytest.mark.parametrize("options", ["", "--likelihood gaussian --decoder-variance shared --activation sigmoid"])
def test_the_program_passes_through_files_that_fit_the_schema(capsys, tmp_path, options):
    path = write_cases(tmp_path, options)
    text = path.read_text()
    answer = subprocess.run(["node", PROGRAM], input=text, capture_output=True, text=True, check=True, timeout=30)
    assert_clean_pass(capsys, write_results(tmp_path, answer.stdout), "--cases", str(path))
    assert_valid(capsys, json.loads(answer.stdout))


@needs_node
@pytest.mark.parametrize(
    ("causes", "stage", "replacements"),
    [
        (
            ["variance-as-scale"],
            "z",
            [("Math.exp(v / 2) * eps", "Math.exp(v) * eps"), ("(d * noise[k]) / 2", "d * noise[k]")],
        ),
        (["kl-averaged"], "kl", [("klWeight = 1;", "klWeight = 1 / z.length;")]),
        (["update-sign"], "eta", [("p, rates[t]", "p, -rates[t]")]),
    ],
)
def test_a_known_fault_is_named_with_its_first_stage(capsys, tmp_path, causes, stage, replacements):
    status, report = verify(capsys, "--run", planted(tmp_path, *replacements))
    assert (status, report["stage"], report["causes"]) == (1, stage, causes), report["explanation"]


@needs_node
def test_a_wrong_backward_pass_is_traced_to_its_layer(capsys, tmp_path):
    no_slope = ("d * slope(y[i])", 'd * (name === "encoder.hidden0" ? 1 : slope(y[i]))')
    status, report = verify(capsys, "--run", planted(tmp_path, no_slope))
    assert (status, report["stage"], report["causes"]) == (1, "G", [])
    assert report["blocks"] == ["encoder.hidden0.weight", "encoder.hidden0.bias"]


@needs_node
@pytest.mark.parametrize(("flags", "expected"), [([], 0), (["--strict"], 1)])
def test_a_clamped_log_is_a_limit_that_fails_only_when_strict(capsys, tmp_path, flags, expected):
    clamp = ("-softplus(l)", "Math.log(Math.max(sigmoid(-l), 1e-7))")
    status, report = verify(capsys, "--run", planted(tmp_path, clamp), *flags)
    assert (status, list(report["limits"])) == (expected, ["log-clamped"])


@pytest.mark.parametrize(
    "option", [f"--{role} {name}" for role in ("posterior", "likelihood") for name in catalogue(role)]
)
def test_the_schema_has_every_stage_that_the_code_writes(capsys, tmp_path, option):
    written = json.loads(write_cases(tmp_path, f"{option} --data-dim 2 --latents 2 --hidden none").read_text())
    assert_valid(capsys, written | {"cases": written["cases"][:1]})


def test_the_schema_refuses_the_results_that_the_code_refuses(capsys, cases):
    main(["cases", "--schema"])
    schema = json.loads(capsys.readouterr().out)
    assert cases["trajectories"][0]["expected"].keys() <= schema["$defs"]["walk"]["properties"].keys()
    right = {"format": "refvae-results", "version": 1, "precision": "float64"}
    right |= {
        key: [{"name": each["name"]} | each["expected"] for each in cases[key]] for key in ("cases", "trajectories")
    }
    jsonschema.validate(right, schema)
    refvae.verify_results(cases, right).require()
    first, *others = right["cases"]
    changes = [{"cases": []}, {"trajectories": []}, {"cases": [first | {"z": []}, *others]}]
    for change in (*changes, {"cases": [first | {"sigma": [1.0]}, *others]}):
        assert not jsonschema.Draft202012Validator(schema).is_valid(right | change)
        with pytest.raises(refvae.InputError):
            refvae.verify_results(cases, right | change)


def test_the_cases_fit_the_schema(capsys, cases):
    assert_valid(capsys, cases)


def test_the_expected_values_pass_as_results(capsys, tmp_path, cases_file, results):
    assert_clean_pass(capsys, write_results(tmp_path, json.dumps(results)), "--cases", str(cases_file))


@pytest.mark.parametrize("key", ["cases", "trajectories"])
def test_every_entry_says_what_it_catches(cases, key):
    assert cases[key]
    assert [entry["name"] for entry in cases[key] if not entry["catches"]] == []


def test_results_that_are_not_json_are_refused(capsys, tmp_path, cases_file):
    message = refusal(capsys, write_results(tmp_path, '{\n"format": oops}'), "--cases", str(cases_file))
    for word in ("results.json", "JSON", "line 2"):
        assert word in message


# Each of these spoils the results, and returns the words that name the place.
def wrong_version(results):
    results["version"] = 2
    return ["version"]


def missing_case(results):
    return [results["cases"].pop(1)["name"]]


def missing_block(results):
    del results["cases"][1]["G"]["encoder.mean.bias"]
    return ["results.cases[1].G", "encoder.mean.bias"]


def misshapen_block(results):
    results["cases"][1]["G"]["decoder.logits.weight"].pop()
    return ["results.cases[1].G.decoder.logits.weight"]


def missing_block_in_a_step(results):
    del results["trajectories"][1]["eta"][1]["encoder.mean.bias"]
    return ["results.trajectories[1].eta[1]", "encoder.mean.bias"]


def text_for_a_number(results):
    block = results["cases"][1]["G"]["encoder.mean.bias"]
    block[0] = str(block[0])
    return ["results.cases[1].G.encoder.mean.bias[0]"]


@pytest.mark.parametrize(
    "spoil", [wrong_version, missing_case, missing_block, misshapen_block, missing_block_in_a_step, text_for_a_number]
)
def test_malformed_results_are_refused_with_the_place(capsys, tmp_path, cases_file, results, spoil):
    place = spoil(results)
    message = refusal(capsys, write_results(tmp_path, json.dumps(results)), "--cases", str(cases_file))
    for word in place:
        assert word in message


@needs_node
def test_a_program_that_hangs_is_stopped(capsys, tmp_path):
    command = planted(tmp_path, ("console.log(JSON.stringify(results));", "setTimeout(() => {}, 30000);"))
    start = time.monotonic()
    message = refusal(capsys, "--run", command, "--timeout", "0.3")
    assert time.monotonic() - start < 5
    assert "0.3" in message


@needs_node
def test_a_program_that_crashes_is_reported_with_its_error(capfd, tmp_path):
    command = planted(tmp_path, ("const klWeight = 1;", "const klWeight = undefinedWeight;"))
    start = time.monotonic()
    message = refusal(capfd, "--run", command)  # capfd: the program writes to the real stderr
    assert time.monotonic() - start < 5
    assert "undefinedWeight is not defined" in message
    assert "exited with status 1" in message


def test_a_program_that_does_not_exist_is_named(capsys, tmp_path):
    start = time.monotonic()
    message = refusal(capsys, "--run", shlex.quote(str(tmp_path / "absent-vae")))
    assert time.monotonic() - start < 5
    assert "absent-vae" in message
