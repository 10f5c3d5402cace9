"use strict";
// Text reaches the page only as text nodes and attribute values, never as markup: names come from users' files.

const report = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const addTo = (id, ...children) => fill(document.getElementById(id), {}, children);

function refill(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

function dropSection(id) {
  document.getElementById(id).remove();
  document.querySelector(`nav a[href="#${id}"]`).remove();
}

const quiet = (...text) => html("p", { class: "quiet" }, text);
const note = (text) => html("p", { class: "note" }, text);
const badge = (tone, text = tone) => html("span", { class: "badge", "data-tone": tone }, text);
const label = (text) => html("div", { class: "label" }, text);
const row = (...children) => html("div", { class: "row" }, children);
const aside = (...text) => html("span", { class: "quiet" }, text);
const button = (text, onclick, attributes = {}) =>
  Object.assign(html("button", { type: "button", ...attributes }, text), { onclick });
const colour = (index) => `var(--line-${index % 8})`;
const dot = (paint) => html("span", { class: "dot", style: `background: ${paint}` });
const runName = (index) => [dot(colour(index)), report.runs[index].name];
/** A submission is held as a run with one result and no curves. */
const trainingRuns = [...report.runs.keys()].filter((index) => report.runs[index].kind === "run");
const allResults = report.runs.flatMap((run, index) =>
  run.results.map((result) => ({ ...result, run: index, label: `${run.name} on ${result.name}` })),
);
const hasTaskNetworks = (scores) => Boolean(scores.by_solver || scores.protocol?.task_networks);

function resultMenu(name, results) {
  const options = results.map((result) => html("option", {}, result.label));
  return html("select", { "aria-label": name }, options);
}

/** Buttons of which one is pressed. `options` holds [value, text] pairs. */
function choices(options, choose) {
  const buttons = options.map(([value, text]) => button(text, () => choose(value), { value }));
  return html("div", { class: "choices" }, buttons);
}

function markPressed(group, value) {
  for (const each of group.querySelectorAll("button")) each.setAttribute("aria-pressed", each.value === value);
}

const orDash = (format) => (value) => (typeof value === "number" ? format(value) : "–");
const significant = (value, digits = 3) => Number(value.toPrecision(digits));
const whole = orDash((value) => Math.round(value).toLocaleString("en"));
const percent = orDash((value) => `${significant(100 * value)}%`);
const gigabytes = orDash((value) => `${significant(value / 1e9)} GB`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** A score reads as on the console, where Python rounds its exact binary value and sends a tie to the even digit. */
const SCORE = new Intl.NumberFormat("en", { minimumFractionDigits: 4, roundingMode: "halfEven" });
const scoreText = orDash((value) => SCORE.format(value.toFixed(100)));
const intervalText = (interval) => interval.map(scoreText).join(" to ");

const MULTIPLES = Object.entries({ T: 1e12, B: 1e9, M: 1e6, k: 1e3 });
const compact = orDash((value) => {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return significant(value).toExponential();
  const [suffix, unit] = MULTIPLES.find(([, unit]) => size >= unit) ?? ["", 1];
  return significant(value / unit) + suffix;
});

/** The largest unit that fits twice, as its seconds and its name. */
function timeUnit(seconds) {
  const [name, unit] = Object.entries({ d: 86400, h: 3600, min: 60 }).find(([, unit]) => seconds >= 2 * unit) ?? [
    "s",
    1,
  ];
  return [unit, name];
}

function duration(seconds, digits = 3) {
  const [unit, name] = timeUnit(seconds);
  return orDash(() => `${significant(seconds / unit, digits)} ${name}`)(seconds);
}
