"""`verify` and the test vectors on PyTorch ports of the likelihoods for counts, classes and absolute errors."""

import json
from importlib import resources

import pytest

import refvae
from refvae.distributions.categorical import Categorical
from tests.distributions.test_likelihoods import FIVE, OwnCategorical, OwnPoisson

torch = pytest.importorskip("torch")
from tests.measuring.port.test_verify import own  # noqa: E402

F, laws = torch.nn.functional, torch.distributions


def negative_binomial(x, head):
    log_r = head("log_dispersion")
    return laws.NegativeBinomial(log_r.exp(), logits=head("log_mean") - log_r).log_prob(x)


PORTS = {
    "poisson": lambda x, head: laws.Poisson(head("log_rate").exp()).log_prob(x),
    "negative-binomial": negative_binomial,
    "categorical": lambda x, head: laws.OneHotCategorical(logits=head("logits")).log_prob(x),
    "multinomial": lambda x, head: laws.Multinomial(logits=head("logits"), validate_args=False).log_prob(x),
    "laplace": lambda x, head: laws.Laplace(head("mean"), head("log_scale").exp()).log_prob(x),
}


def port(log_likelihood, dtype=torch.float32, offset=0.0):
    """A candidate with one hidden layer and the analytic KL."""

    def candidate(params, x, eps):
        p = {name: torch.tensor(block, dtype=dtype, requires_grad=True) for name, block in params.items()}
        x, eps = torch.tensor(x, dtype=dtype), torch.tensor(eps, dtype=dtype)

        def layer(name, a):
            return F.linear(a, p[f"{name}.weight"], p[f"{name}.bias"])

        encoded = layer("encoder.hidden0", x).tanh()
        mean, log_var = layer("encoder.mean", encoded), layer("encoder.log_var", encoded)
        decoded = layer("decoder.hidden0", mean + (log_var / 2).exp() * eps).tanh()
        kl = (mean**2 + log_var.exp() - 1 - log_var).sum() / 2
        loss = (kl - log_likelihood(x, lambda head: layer(f"decoder.{head}", decoded)).sum()) / len(x) + offset
        loss.backward()
        return loss.item(), {name: block.grad.numpy() for name, block in p.items()}

    return candidate


def model_with(likelihood, data_dim=8):
    return refvae.mlp_vae(data_dim, 3, (4,), likelihood=likelihood)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("data_dim", [1, 2, 8, 200])
@pytest.mark.parametrize("name", FIVE)
def test_right_ports_pass(name, data_dim, dtype):
    report = refvae.verify(port(PORTS[name], dtype), model_with(name, data_dim))
    report.require()
    assert report.conventions.get("likelihood constant", "kept") == "kept"


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize("data_dim", [1, 2])
def test_the_references_own_bound_passes_on_the_shortest_rows(name, data_dim):
    model = model_with(name, data_dim)
    refvae.verify(own(model, "iwae"), model, estimator="iwae", expect="specified", strict=True).require()


def test_a_port_with_several_groups_passes():
    def log_likelihood(x, head):
        return x.view(-1, 4) * head("logits").view(-1, 4).log_softmax(-1)

    refvae.verify(port(log_likelihood), model_with(Categorical(4))).require()
    assert refvae.verify(port(log_likelihood), model_with("categorical")).verdict == "fail"


def test_a_users_own_densities_are_served():
    def poisson(x, head):
        return laws.Poisson(head("eta").exp()).log_prob(x)

    refvae.verify(port(poisson), model_with(OwnPoisson())).require()
    refvae.verify(port(PORTS["categorical"]), model_with(OwnCategorical())).require()
    clipped = port(lambda x, head: poisson(x.clamp(max=2), head))
    assert refvae.verify(clipped, model_with(OwnPoisson())).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "log_likelihood"),
    [
        ("poisson", lambda x, head: PORTS["poisson"](x.clamp(max=2), head)),
        ("poisson", lambda x, head: PORTS["poisson"](x.clamp(max=15), head)),
        ("multinomial", lambda x, head: PORTS["multinomial"](x.clamp(max=1), head)),
        ("negative-binomial", lambda x, head: negative_binomial(x, lambda name: -head(name))),
        ("categorical", lambda x, head: x * head("logits").softmax(-1).log_softmax(-1)),
        ("laplace", lambda x, head: laws.Laplace(head("mean"), (head("log_scale") / 2).exp()).log_prob(x)),
    ],
)
def test_wrong_ports_fail_in_the_likelihood(name, log_likelihood):
    report = refvae.verify(port(log_likelihood), model_with(name))
    assert report.verdict == "fail"
    assert "likelihood" in report.terms


@pytest.mark.parametrize(
    ("name", "log_likelihood"),
    [
        ("poisson", lambda x, head: -F.poisson_nll_loss(head("log_rate"), x, reduction="none")),
        ("multinomial", lambda x, head: x * head("logits").log_softmax(-1)),
        ("laplace", lambda x, head: -(x - head("mean")).abs() / head("log_scale").exp() - head("log_scale")),
    ],
)
def test_leaving_out_the_constant_term_is_a_convention(name, log_likelihood):
    report = refvae.verify(port(log_likelihood), model_with(name))
    report.require()
    assert report.conventions["likelihood constant"] == "dropped"
    assert (
        refvae.verify(port(log_likelihood), model_with(name), expect={"likelihood constant": "kept"}).verdict == "fail"
    )
    assert refvae.verify(port(log_likelihood, offset=1.5), model_with(name)).causes == ["kl-constant"]


@pytest.mark.parametrize(
    ("name", "log_likelihood", "limit", "place"),
    [
        (
            "poisson",
            lambda x, head: PORTS["poisson"](x, lambda n: head(n).clamp(max=8)),
            "log-clamped",
            "log_rate = 10",
        ),
        ("categorical", lambda x, head: x * (head("logits").softmax(-1) + 1e-20).log(), "log-clamped", "logits = 100"),
    ],
)
def test_a_limit_is_found_at_the_densitys_own_edges(name, log_likelihood, limit, place):
    report = refvae.verify(port(log_likelihood), model_with(name))
    report.require()
    assert f"decoder.{place}" in report.limits[limit]


@pytest.mark.parametrize("name", FIVE)
def test_the_vectors_pass_with_their_own_answers_and_meet_the_schema(name):
    cases = json.loads(json.dumps(refvae.make_cases(model_with(name)), allow_nan=False))
    answers = {key: [{"name": c["name"]} | c["expected"] for c in cases[key]] for key in ("cases", "trajectories")}
    results = {"format": "refvae-results", "version": 1, "precision": "float64"} | answers
    refvae.verify_results(cases, results, expect="specified", strict=True).require()
    schema = json.loads(resources.files("refvae.measuring.port").joinpath("cases.schema.json").read_text("utf-8"))
    assert cases["cases"][0]["expected"].keys() <= schema["$defs"]["answer"]["properties"].keys()
