"""Every fault, limit and reason that a report can give."""

from typing import NamedTuple

PARTS = ("sample", "kl", "likelihood", "balance")  # of the objective
UNLISTED = "unlisted"  # a fault that fits none of these. A report shows its counterexample, and never this id


class Entry(NamedTuple):
    text: str  # for when the evidence allows nothing more exact
    masks: tuple[str, ...] = ()  # "part: id" of the faults that it would cause too, and that are then not reported


KL_GRADIENT = ("kl: prior-gradient-missing", "kl: gradient-mismatch")
WEIGHTS = ("balance: kl-weighted", "balance: kl-averaged", "balance: likelihood-averaged", "balance: kl-sign")
FAULTS = {
    UNLISTED: Entry("an error that fits no known mistake"),
    "not-finite": Entry("the loss is not finite"),
    "variance-as-scale": Entry("z = μ + σ² ε, for σ as your KL reads it; the noise has to be scaled by σ"),
    "noise-scaled": Entry("the noise is not scaled by the σ that your KL reads"),
    "noise-ignored": Entry(
        "z does not depend on the noise. A model in eval mode often skips its draw",
        masks=("sample: noise-shared", "sample: noise-scaled", "sample: sample-detached"),
    ),
    "noise-shared": Entry("entries share their noise; every row and every latent needs its own"),
    "noise-uniform": Entry("the noise is uniform, not normal, as when `rand` stands for `randn`"),
    "noise-reused": Entry("every step draws the same noise: its key or its seed is fixed, or it is kept in a buffer"),
    "sample-detached": Entry("no gradient flows through z: it is detached, or drawn by `sample`", KL_GRADIENT),
    "activation-on-head": Entry("something bounds a head that has to be free"),
    "heads-share-output": Entry("the mean and the scale are both made from the same outputs of one layer"),
    "kl-sigma-for-variance": Entry("it has σ where σ² belongs, for σ as your sample reads it"),
    "kl-reversed": Entry("it is KL(prior ‖ q), and has to be KL(q ‖ prior)"),
    "kl-formula": Entry("it is not the KL for the μ and σ that your sample uses"),
    "kl-constant": Entry("the KL's constant is wrong or missing"),
    "kl-detached": Entry("it counts in the value, but sends back no gradient"),
    "prior-gradient-missing": Entry("log r(z) sends no gradient to z, so nothing pulls q to the prior"),
    "log-det-sign": Entry("the flow's log-determinant has the wrong sign: log q = log q₀ − log |det|"),
    "sigmoid-twice": Entry("probabilities go into a loss that expects logits"),
    "target-swapped": Entry("the data and the prediction have traded places in the cross-entropy"),
    "gaussian-constant-dropped": Entry("the Gaussian's constant, such as its log 2π, is wrong or missing"),
    "likelihood-constant": Entry("the likelihood's constant is wrong or missing"),
    "likelihood-unnormalised": Entry("its total over the data depends on the decoder's output"),
    "data-outside-support": Entry(
        "the data lies where the likelihood is not defined", masks=("likelihood: activation-on-head",)
    ),
    "rows-mixed": Entry(
        "one row's term reads another row's data or output", ("likelihood: likelihood-unnormalised", *WEIGHTS)
    ),
    "likelihood-averaged": Entry("the likelihood is averaged over the data's entries, and the KL is summed"),
    "kl-averaged": Entry("the KL is averaged over the latents, and the likelihood is summed"),
    "kl-weighted": Entry("the KL's weight is not the declared one"),
    "kl-sign": Entry("the KL has the wrong sign: training raises it, where it has to be lowered"),
    "gradient-mismatch": Entry("the gradient is not the derivative of the value", (*KL_GRADIENT, *WEIGHTS)),
    "iwae-log-k-missing": Entry("the bound's − log k is wrong or missing"),
    "iwae-wrong-axis": Entry("the log-sum-exp runs over different rows; it has to run over one row's draws"),
    "iwae-mean-of-logs": Entry("the log weights are averaged, which gives the plain ELBO and not the bound"),
    "iwae-weights-not-detached": Entry("gradient flows through the surrogate's normalised weights"),
    "iwae-sign": Entry("the draws are weighted by exp of the loss, so the worst of them counts most"),
    "overflow": Entry("the log weights are exponentiated without a shift, which gives 0"),
    "update-sign": Entry("the step goes the wrong way: it descends the ELBO"),
    "gradients-accumulate": Entry("gradients are not cleared between steps, so they add up"),
    "weight-decay": Entry("each step also shrinks the parameters, which the rule does not"),
    "adam-bias-correction": Entry("the bias correction is missing, or ignores the step count"),
    "adam-epsilon": Entry("epsilon sits under the square root; it has to be added to the root"),
}


class LimitEntry(NamedTuple):
    text: str  # it is followed by where
    remedy: str


# Where code that is right at ordinary values stops being right.
LIMITS = {
    "overflow": LimitEntry("the result is not finite", "work with logarithms, or clamp what goes into exp"),
    "kink-at-zero": LimitEntry("the slope is wrong", "build the loss from softplus, and not from max and abs"),
    "log-clamped": LimitEntry("the likelihood's gradient is lost", "compute it from logits, with no guard"),
    "log-q-cancels": LimitEntry("log q loses its digits", "compute it from ε, and not from z − μ"),
    "log-var-clamped": LimitEntry("the log-variance is clamped", "beyond that it gets no gradient"),
    "kl-clamped": LimitEntry("the KL is clamped", "beyond that it gets no gradient"),
    "gradient-mismatch": LimitEntry("the gradient is not the derivative of the value", "clamp both, or neither"),
}

USE_AUDIT = "refvae.audit can judge it"
# Why a part is unchecked. {} stands for the detail of a `Gap`.
REASONS = {
    # Of the whole step.
    "no-vae": "no sample z = μ + σ ε and no Gaussian KL lead to this loss, so it does not look like a VAE's",
    "no-parameters": "this loss depends on no layer and on no parameter",
    "no-backward": "the script ended without a backward pass of PyTorch's, so there was no step to judge",
    "not-replayable": "it could not be run again on other values ({})",
    "not-finite": "it cannot be measured while the loss is not finite",
    "out-of-memory": "refvae ran out of memory here, which is no fault of your code. Audit a smaller batch",
    "bug": "refvae itself has a bug here, which is no fault of your code. Please report it: {}",
    # Of any part.
    "not-rebuilt": "what was measured of it does not give all of its numbers: {}",
    "masked": "it cannot be judged until {} is mended",
    "hidden": "what was found in another part may hide a fault here",
    # Of the sample and the KL.
    "no-sample": "it needs the sample's μ and σ, which are not known",
    "not-gaussian": "the latents are not drawn as μ + σ ε with normal noise, entry by entry",
    "heads-entangled": "μ and σ are not each set by one number that the KL reads too",
    "no-kl": "the loss has no KL term",
    "kl-elsewhere": "no term of the loss is a KL, but {} may stand for one",
    "unknown-kl": "it is neither the KL to a Gaussian prior nor a slip in one",
    "partly-detached": "some of the decoder's outputs send a gradient to z and others do not, which may be meant",
    "flow": "z is transformed before it is scored or decoded, as in a flow",
    "prior-reads-z": "the prior's mean or scale is computed from the latents that it scores",
    "not-a-bound": "the likelihood and the KL are joined neither as a sum nor as the importance-weighted bound",
    "bound-gradient": "the encoder's gradient is neither the bound's own nor `dreg`",
    # Of the likelihood.
    "no-likelihood": "no term compares the decoder's outputs with the data",
    "not-entrywise": "it does not score the data entry by entry",
    "no-total": "its total over the data could not be found",
    "softmax-as-bernoulli": "it scores each class of a softmax as a bit of its own, which is no categorical "
    "likelihood. For one-hot rows, use a cross-entropy over the classes",
    # Of the balance.
    "needs-both": "it needs both the KL and the likelihood{}",
    "uneven-weights": "the KL's weight against the likelihood differs from entry to entry",
    "mixed-signs": "one part of the likelihood is raised while another is lowered",
    "formula-weight": "a wrong formula has no one weight",
    "warm-up": "the KL is multiplied by 0, as at the start of a warm-up. {}",
    "scored-often": "the data is scored {} times for each draw, and these are not averaged",
    "tempered": "the log weights are multiplied by {} before they are pooled",
    "evaluation-unit": "this value takes no gradient, so it is an evaluation. It is {} times the sum over the "
    "rows, which is neither that sum, nor their mean, nor bits per dimension",
    "unknown-constant": "the value's constant counts here, and that of the likelihood could not be found",
    "value-disagrees": "the value disagrees with the gradient by {} nats a row. A further term would do so",
    # Of a port, or of one step's arrays.
    "own-noise": "two identical calls gave different results: the code draws noise of its own, has dropout, or keeps "
    "some state, such as a warm-up counter. Make it use the eps that it is given, of shape {}; refvae.adapters does "
    f'that for code that draws this shape. If yours draws k values a row, pass estimator="iwae" and k=. {USE_AUDIT}',
    "cannot-call": "{}. Pass batch_size= if it needs one, or use refvae.audit with your own batch",
    "coarse": "the rounding is that of half precision or TF32, which hides mistakes. Run the code in float32 or "
    'float64: turn off autocast and torch.backends.cuda.matmul.allow_tf32, or ask JAX for the "highest" matmul '
    "precision. refvae.audit judges the objective in any precision, and refvae.verify_op a single kernel",
    "other-networks": "this is not the network that was described: it has another activation, another input or "
    f"batch norm. Declare the same networks with mlp_vae. {USE_AUDIT} around any network",
    "only-through-networks": "it is seen only through the networks' gradients, and those are off",
    "weight-penalty": f"the loss has a further term, a penalty on the weights. {USE_AUDIT}",
    "free-bits": f"the KL has no gradient where it is small, as under free bits. {USE_AUDIT}",
    "unknown-link": f"σ may come from its head in a way that is not known here. {USE_AUDIT}",
    "other-likelihood": f"its gradient is that of a softmax, or some entries have none, as under a mask. {USE_AUDIT}",
    "only-the-value": "it sends no gradient straight to the heads, as under `stl`, and one value cannot show that it "
    f"is right. {USE_AUDIT}",
    "no-trace": f"a KL of weight 0 leaves no trace in the gradient. {USE_AUDIT}",
    "fixed-batch": "the KL's weight would be right if one term were divided by a fixed batch size: pass batch_size={}",
    "faint-kl": "the KL is too faint in this step to tell its weight. Record a later step, or one in float64",
    "all-positive": f"{{}} is positive in every entry, as when a softplus bounds it. {USE_AUDIT}",
    "few-draws": "give at least two steps, two rows and {} draws in all",
}
