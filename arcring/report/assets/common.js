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

function dropSection(id) {
  document.getElementById(id).remove();
  document.querySelector(`nav a[href="#${id}"]`).remove();
}

const quiet = (...text) => html("p", { class: "quiet" }, text);
const note = (text) => html("p", { class: "note" }, text);
const badge = (tone, text = tone) => html("span", { class: "badge", "data-tone": tone }, text);
const colour = (index) => `var(--line-${index % 8})`;
const dot = (paint) => html("span", { class: "dot", style: `background: ${paint}` });
const runName = (index) => [dot(colour(index)), report.runs[index].name];
/** A submission is held as a run with one result and no curves. */
const trainingRuns = [...report.runs.keys()].filter((index) => report.runs[index].kind === "run");
const allResults = report.runs.flatMap((run, index) =>
  run.results.map((result) => ({ ...result, run: index, label: `${run.name} on ${result.name}` })));
const resultMenu = (label, results) => html("select", { "aria-label": label }, results.map((result) => html("option", {}, result.label)));

/** Buttons of which one is pressed. `options` holds [value, label] pairs; the first is chosen at once. */
function choices(options, choose) {
  const buttons = options.map(([value, label]) => html("button", { value, type: "button" }, label));
  const press = (pressed) => {
    for (const button of buttons) button.setAttribute("aria-pressed", button === pressed);
    choose(pressed.value);
  };
  for (const button of buttons) button.onclick = () => press(button);
  press(buttons[0]);
  return html("div", { class: "choices" }, buttons);
}

const orDash = (format) => (value) => (typeof value === "number" ? format(value) : "–");
const significant = (value, digits = 3) => Number(value.toPrecision(digits));
const whole = orDash((value) => Math.round(value).toLocaleString("en"));
const percent = orDash((value) => `${significant(100 * value)}%`);
const gigabytes = orDash((value) => `${significant(value / 1e9)} GB`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const compact = orDash((value) => {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return significant(value).toExponential();
  const [unit, suffix] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([unit]) => size >= unit) ?? [1, ""];
  return significant(value / unit) + suffix;
});
const timeUnit = (seconds) => [[172800, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [-Infinity, 1, "s"]]
  .find(([from]) => seconds >= from).slice(1);
const duration = orDash((seconds) => {
  const [unit, name] = timeUnit(seconds);
  return `${significant(seconds / unit)} ${name}`;
});
