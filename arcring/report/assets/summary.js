// The runs' cards, their scores, their history and their settings.

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "–");
  const items = known.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  return html("dl", { class: "facts" }, items);
}

function meter(share, paint) {
  return html("div", { class: "meter" }, html("div", { style: `width: ${100 * share}%; background: ${paint}` }));
}

/** Each cell also holds its column's heading, since a narrow window stacks the cells of a wordy table. */
function table(heads, rows, kind = "wordy") {
  const headings = heads.map((head) => html("th", {}, head));
  const cell = (content, column) => html("td", { "data-head": headings[column].textContent }, content);
  const body = rows.map((cells) => html("tr", {}, cells.map(cell)));
  return html("table", { class: kind }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
}

const interruptions = (run) => run.events.filter(({ event }) => !["start", "resume", "finished"].includes(event));

function runCard(index) {
  const run = report.runs[index];
  const { step = 0, tokens, elapsed_s, loss, time_left_s } = run.last;
  const progress = `step ${whole(step)}` + (run.total_steps ? ` of ${whole(run.total_steps)}` : "");
  return html(
    "div",
    { class: "card" },
    row(html("h3", {}, runName(index)), badge(run.state), aside(progress)),
    run.total_steps > 0 && meter(step / run.total_steps, colour(index)),
    facts([
      ["Preset", run.preset],
      ["Pretrained model", run.settings?.pretrained],
      ["Parameters", compact(run.parameters)],
      ["Tokens", compact(tokens)],
      ["Training time", duration(elapsed_s)],
      ["Time left", run.state === "finished" ? null : duration(time_left_s)],
      ["Last loss", compact(loss)],
      ["Interruptions", whole(interruptions(run).length)],
    ]),
    run.notes.map(note),
  );
}

const someOrNone = (count) => (count ? whole(count) : "none");
const PROTOCOL = new Map([
  ["weights", (kind) => (kind === "ema" ? "averaged weights" : `${kind} weights`)],
  ["views", (count) => `up to ${counted(count, "view")}`],
  ["search_threshold", (least) => `searched for grids with a probability over ${least}`],
  ["rescore_views", (count) => (count ? `rescored over ${counted(count, "view")}` : "no rescoring")],
  ["task_networks", (count) => count && `${counted(count, "network")} trained on each task alone`],
  ["adaptation_steps", (count) => (count ? `${counted(count, "step")} of adaptation` : "no adaptation")],
  ["demonstrations_trained_on", (count) => `trained on the demonstrations of ${someOrNone(count)} of these tasks`],
  ["test_inputs_trained_on", (count) => `trained on ${someOrNone(count)} of these test inputs`],
  ["ids_trained_on", (count) => `trained on other grids under the ids of ${whole(count)} of these tasks`],
  ["too_large", (count) => count && `${counted(count, "test pair")} too large for the model`],
  ["initialised_from", (path) => `initialised from ${path}`],
  ["pretrained", (name) => `fine-tuned from ${name}`],
  ["pretraining_data", () => "what that model saw in pretraining is unknown"],
]);

function sourceAndProtocol({ source, solutions, protocol = {} }) {
  const keys = [...new Set([...PROTOCOL.keys(), ...Object.keys(protocol)])].filter((key) => protocol[key] != null);
  const phrase = (key) =>
    PROTOCOL.has(key) ? PROTOCOL.get(key)(protocol[key]) : `${key} ${settingText(protocol[key])}`;
  const parts = { Source: source, "--tasks": solutions, Protocol: keys.map(phrase).filter(Boolean).join("; ") };
  const known = Object.entries(parts).filter(([, text]) => text);
  return quiet(known.map(([name, text]) => `${name}: ${text}. `));
}

/** What could make the score too high, besides the leaked tasks that it leaves out. */
function leakWarnings({ protocol = {}, leaked_ids }) {
  const warnings = [];
  // Older results have no list of leaked tasks, and looked neither for recoloured copies nor behind --init-from.
  if (protocol.test_inputs_trained_on == null || !leaked_ids) {
    warnings.push("Leaks are unknown: nothing here records all that the model was trained on.");
  }
  if (protocol.test_inputs_trained_on > 0 && !leaked_ids?.length) {
    warnings.push("Training held some of these test inputs, so this is not a held-out score.");
  }
  if (protocol.ids_trained_on > 0) {
    const found = "Training held other grids under some of these tasks' ids.";
    warnings.push(`${found} If they were generated from these tasks, this is not a held-out score.`);
  }
  return warnings.map(note);
}

function headline(scores, paint) {
  if (scores.score == null) {
    const cause = scores.leaked ? "every task has leaked" : "their solutions are unknown. --tasks can supply them";
    return quiet(`These answers have no score, since ${cause}.`);
  }
  const alone = scores.by_solver;
  const [score, interval] = alone ? [alone.model, scores.model_interval] : [scores.score, scores.score_interval];
  const solver = alone ? "by the model alone " : hasTaskNetworks(scores) && "by the model with task networks ";
  const details = aside(
    solver,
    `on ${counted(scores.tasks, "task")}`,
    interval && `, 95% interval ${intervalText(interval)}`,
  );
  return [
    row(html("span", { class: "headline" }, scoreText(score)), details),
    meter(score, paint),
    !alone &&
      hasTaskNetworks(scores) &&
      note("The model's own score is unknown, since only the joint answers were stored."),
  ];
}

function sizeTable(groups) {
  const side = ({ min_side, max_side }) => (max_side == null ? `over ${min_side - 1}` : `${min_side} to ${max_side}`);
  const cells = (group) => [
    side(group),
    whole(group.tasks),
    scoreText(group.score),
    intervalText(group.score_interval),
  ];
  return table(["Largest side", "Tasks", "Score", "95% interval"], groups.map(cells), "figures");
}

function scoreDetails(scores) {
  const { by_solver: alone, leaked } = scores;
  const beside = [
    ["With task networks", alone && scoreText(scores.score)],
    ["Task networks alone", scoreText(alone?.task_networks)],
    [`On ${counted(leaked?.tasks, "leaked task")}`, scoreText(leaked?.score)],
    ["Validation loss", compact(scores.validation?.loss)],
  ];
  const parts = [
    ["Per output", scoreText(scores.per_output)],
    ["Fully solved", scoreText(scores.fully_solved)],
    ["First attempt", scoreText(scores.pass_at_1)],
    ["Any candidate", scoreText(scores.ceiling)],
    ["Lost in the vote", scores.ceiling == null ? null : scoreText(scores.ceiling - scores.score)],
  ];
  const isJoint = alone?.model != null;
  return [
    isJoint ? [facts(beside), label("The model with task networks"), facts(parts)] : facts([...beside, ...parts]),
    scores.outcomes && html("p", { class: "outcomes" }, scores.outcomes),
    scores.by_size?.length > 0 && sizeTable(scores.by_size),
    leaked && quiet("The model was trained on test pairs of the leaked tasks, so no other score counts them."),
  ];
}

function otherEvaluation({ scores, origin, file }) {
  const { step, score, by_solver: alone, leaked } = scores;
  const parts = [
    alone?.model != null && `${scoreText(alone.model)} alone`,
    score == null ? "no score" : scoreText(score) + (hasTaskNetworks(scores) ? " with task networks" : ""),
    leaked && `${scoreText(leaked.score)} on ${counted(leaked.tasks, "leaked task")}`,
  ];
  const place = aside(`(${file}`, origin && `, made by ${origin}`, ")");
  return html("p", { class: "other" }, `Step ${whole(step)}: ${parts.filter(Boolean).join(", ")} `, place);
}

function scoreCard({ name, scores, origin, others, notes, run: index }) {
  const title = html("h3", {}, runName(index), " on ", name);
  return html(
    "div",
    { class: "card score" },
    row(
      title,
      scores.step != null && aside(`step ${whole(scores.step)}`),
      origin && badge("other", `made by ${origin}`),
    ),
    headline(scores, colour(index)),
    scoreDetails(scores),
    sourceAndProtocol(scores),
    leakWarnings(scores),
    notes.map(note),
    others.length > 0 && [label("Other evaluations"), others.map(otherEvaluation)],
  );
}

function foldingCard(title, content, isOpen = true) {
  const card = html("details", { class: "card" }, html("summary", {}, title), content);
  return Object.assign(card, { open: isOpen });
}

function historyCard(index) {
  const rows = report.runs[index].events.map(({ event, step, time, details }) => [
    badge(event),
    whole(step),
    time,
    details,
  ]);
  const content = rows.length ? table(["Event", "Step", "Time", "Details"], rows) : quiet("No events were logged.");
  return foldingCard(runName(index), html("div", { class: "events" }, content));
}

const settingText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));

function settingsCards() {
  const settings = trainingRuns.map((index) => new Map(Object.entries(report.runs[index].settings)));
  const names = [...new Set(settings.flatMap((map) => [...map.keys()]))];
  const rows = names.map((name) => [name, ...settings.map((map) => settingText(map.get(name)))]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const card = (title, shown, isOpen) =>
    shown.length > 0 && foldingCard(title, table(["Setting", ...trainingRuns.map(runName)], shown), isOpen);
  return [card("Settings that differ", differing, true), card("All settings and versions", rows, false)];
}

function showSummary() {
  const cards = (children) => html("div", { class: "cards" }, children);
  const meaning = "The score is the mean over tasks of the share of test inputs that one of two attempts solves.";
  addTo("runs", cards(trainingRuns.map(runCard)));
  addTo("scores", quiet(allResults.length ? meaning : "No evaluation has finished yet."), report.notes.map(note));
  addTo("scores", cards(allResults.map(scoreCard)));
  addTo("history", html("div", { class: "stack" }, cards(trainingRuns.map(historyCard)), settingsCards()));
  if (!trainingRuns.length) ["runs", "history"].forEach(dropSection);
}

showSummary();
