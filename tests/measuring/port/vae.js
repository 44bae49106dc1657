// A VAE written from notes/cases.md alone: cases on stdin, results on stdout.
//   refvae verify --run "node tests/measuring/port/vae.js" --specified --strict
"use strict";

const LOG_2PI = Math.log(2 * Math.PI);
const sum = (v) => v.reduce((total, t) => total + t, 0);
const add = (u, v) => u.map((t, i) => t + v[i]);
// Both stay accurate in the tails, and neither overflows.
const sigmoid = (y) => (y >= 0 ? 1 / (1 + Math.exp(-y)) : Math.exp(y) / (1 + Math.exp(y)));
const softplus = (y) => Math.max(y, 0) + Math.log1p(Math.exp(-Math.abs(y)));

// Each function with its slope, both in terms of the input.
const FUNCTIONS = {
  linear: { f: (y) => y, slope: () => 1 },
  tanh: { f: Math.tanh, slope: (y) => 1 / Math.cosh(y) ** 2 },
  sigmoid: { f: sigmoid, slope: (y) => sigmoid(y) * sigmoid(-y) },
  softplus: { f: softplus, slope: sigmoid },
  relu: { f: (y) => Math.max(y, 0), slope: (y) => (y > 0 ? 1 : 0) },
};

const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, f(v, k)]));
const zerosLike = (a) => (Array.isArray(a) ? a.map(zerosLike) : 0);
const addScaled = (a, c, b) => (Array.isArray(a) ? a.map((t, i) => addScaled(t, c, b[i])) : a + c * b);

// f(W a + b). `back` takes the gradient in the output, adds to G, and returns the gradient in a.
function layer(params, G, name, a, { f, slope } = FUNCTIONS.linear) {
  const W = params[`${name}.weight`];
  const y = add(W.map((w) => sum(w.map((t, j) => t * a[j]))), params[`${name}.bias`]);
  function back(dOut) {
    const dy = dOut.map((d, i) => d * slope(y[i]));
    dy.forEach((d, i) => {
      G[`${name}.bias`][i] += d;
      a.forEach((t, j) => (G[`${name}.weight`][i][j] += d * t));
    });
    return a.map((_, j) => sum(dy.map((d, i) => d * W[i][j])));
  }
  return { out: y.map((t) => f(t)), back };
}

// The hidden layers of the encoder or of the decoder, as one layer.
function trunk(model, params, G, side, input) {
  const layers = [];
  let out = input;
  model.hidden.forEach((_, i) => {
    layers.push(layer(params, G, `${side}.hidden${i}`, out, FUNCTIONS[model.activation]));
    out = layers[i].out;
  });
  return { out, back: (dOut) => layers.reduceRight((d, next) => next.back(d), dOut) };
}

// A likelihood adds its own gradients to G, and returns its stages and its gradient in a.
function bernoulli(model, params, G, a, x) {
  const head = layer(params, G, "decoder.logits", a);
  const logP = head.out.map((l) => -softplus(-l));
  const logNotP = head.out.map((l) => -softplus(l));
  const log_likelihood = sum(x.map((t, i) => t * logP[i] + (1 - t) * logNotP[i]));
  const dLogits = head.out.map((l, i) => x[i] * sigmoid(-l) - (1 - x[i]) * sigmoid(l));
  return { stages: { logits: head.out, log_likelihood }, da: head.back(dLogits) };
}

function gaussian(model, params, G, a, x) {
  const variance = model.decoder_variance;
  const mean = layer(params, G, "decoder.mean", a, FUNCTIONS[model.decoder_mean]);
  const head = variance === "head" ? layer(params, G, "decoder.log_var", a) : null;
  const common = variance === "shared" ? params["decoder.log_var"][0] : Math.log(variance);
  const logVar = head ? head.out : x.map(() => common);
  const invSd = logVar.map((v) => Math.exp(-v / 2));
  const r = x.map((t, i) => (t - mean.out[i]) * invSd[i]);
  const stages = { x_mean: mean.out, log_likelihood: -sum(r.map((t, i) => t * t + logVar[i] + LOG_2PI)) / 2 };
  const dLogVar = r.map((t) => (t * t - 1) / 2);
  const da = mean.back(r.map((t, i) => t * invSd[i]));
  if (head) return { stages: { ...stages, x_log_var: logVar }, da: add(da, head.back(dLogVar)) };
  if (variance === "shared") G["decoder.log_var"][0] += sum(dLogVar);
  return { stages, da };
}

// The stages of one row; the gradient of its row_h is added to G.
function row(model, params, G, x, eps) {
  const encoder = trunk(model, params, G, "encoder", x);
  const mean = layer(params, G, "encoder.mean", encoder.out);
  const logVar = layer(params, G, "encoder.log_var", encoder.out);
  const noise = logVar.out.map((v, k) => Math.exp(v / 2) * eps[k]);
  const z = add(mean.out, noise);
  const decoder = trunk(model, params, G, "decoder", z);
  const { stages, da } = { bernoulli, gaussian }[model.likelihood](model, params, G, decoder.out, x);
  const log_prior = -sum(z.map((t) => t * t + LOG_2PI)) / 2;
  const log_q = -sum(eps.map((e, k) => e * e + logVar.out[k] + LOG_2PI)) / 2;
  const klWeight = 1;
  const kl = klWeight * (log_q - log_prior);

  const dz = decoder.back(da).map((d, k) => d - klWeight * z[k]);
  const dLogVar = dz.map((d, k) => (d * noise[k]) / 2 + klWeight / 2);
  encoder.back(add(mean.back(dz), logVar.back(dLogVar)));
  return { mean: mean.out, log_var: logVar.out, z, ...stages, log_prior, log_q, kl, row_h: stages.log_likelihood - kl };
}

// Every stage, h and G for a batch.
function evaluate(model, params, x, eps) {
  const total = mapValues(params, zerosLike);
  const rows = x.map((_, b) => row(model, params, total, x[b], eps[b]));
  const stages = mapValues(rows[0], (_, stage) => rows.map((r) => r[stage]));
  const G = mapValues(total, (g) => addScaled(zerosLike(g), 1 / rows.length, g));
  return { ...stages, h: sum(stages.row_h) / rows.length, G };
}

// The parameters after each step of a trajectory.
function train(model, { params, data, indices, eps, rates }) {
  return indices.map((index, t) => {
    const { G } = evaluate(model, params, [data[index]], [eps[t]]);
    params = mapValues(params, (p, name) => addScaled(p, rates[t], G[name]));
    return params;
  });
}

const { model, cases, trajectories } = JSON.parse(require("fs").readFileSync(0, "utf8"));
const results = {
  format: "refvae-results",
  version: 1,
  precision: "float64",
  cases: cases.map((c) => ({ name: c.name, ...evaluate(model, c.params, c.x, c.eps) })),
  trajectories: trajectories.map((t) => ({ name: t.name, eta: train(model, t) })),
};
// JSON.stringify writes numbers that read back exactly, and null for those that are not finite.
console.log(JSON.stringify(results));
