"""An optimizer's steps, against its rule as it is published."""

import math

from refvae.judging.catalogue import UNLISTED
from refvae.judging.measurements import Update
from refvae.judging.statements import Convention, Fault, Note, Statements, Summary

UNCORRECTED = {
    (False, False): "the bias correction is missing",
    (False, True): "the first moment's bias correction is missing",
    (True, False): "the second moment's bias correction is missing",
}


def _faults(update: Update) -> Statements:
    if update.sign < 0:
        yield Fault("update-sign")
    if update.accumulates:
        yield Fault("gradients-accumulate")
    if update.rule == "adam" and update.epsilon_place == "under the root":
        yield Fault("adam-epsilon")
    if update.corrects in UNCORRECTED:
        yield Fault("adam-bias-correction", UNCORRECTED[update.corrects])
    if not update.counts_steps:
        yield Fault("adam-bias-correction", "the bias correction ignores the step count")
    if update.decay:
        amount = "about their own rounding" if math.isnan(update.decay) else f"about {update.decay:.1g} × the rate"
        yield Fault("weight-decay", f"each step also shrinks the parameters, by {amount}")


def judge_update(update: Update, epsilon: float | None = None) -> Statements:
    """`epsilon` is the declared one, if there is one."""
    if move := update.counterexample:
        step, coordinate = move.entry
        text = (
            f"step {step} moves coordinate {coordinate} by {move.found:.9g}, and {update.rule} by {move.expected:.9g}."
        )
        yield Fault(UNLISTED, f"{text}\nThat fits no known mistake: are the settings those declared?")
        return
    yield from _faults(update)
    if epsilon is not None and update.epsilon != epsilon:
        yield Fault(UNLISTED, f"epsilon is {update.epsilon:g}, not the declared {epsilon:g}")
    summary = f"all {update.steps} steps are those of {update.rule}"
    if update.accumulator:  # it hides epsilon
        summary += f", with an accumulator that starts at {update.accumulator:g}"
        yield Convention("accumulator", update.accumulator)
    elif update.epsilon:
        summary += f", with an epsilon of {update.epsilon:g}"
        yield Convention("epsilon", update.epsilon_place)
        yield Convention("epsilon value", update.epsilon)
    yield Summary(summary)
    if update.least_decay and not update.decay:
        yield Note(f"A weight decay below {update.least_decay:.1g} would not have shown.")
