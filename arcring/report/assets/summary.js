// The runs' cards, their scores, their history and their settings.

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "–");
  return html("dl", { class: "facts" }, known.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

const meter = (share, paint) => html("div", { class: "meter" }, html("div", { style: `width: ${100 * share}%; background: ${paint}` }));

function table(heads, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("div", { class: "scroll" }, html("table", {}, line("th", heads), rows.map((cells) => line("td", cells))));
}

const interruptions = (run) => run.events.filter(({ event }) => !["start", "resume", "finished"].includes(event));

function runCard(index) {
  const run = report.runs[index];
  const { step = 0, tokens, elapsed_s, loss, time_left_s } = run.last;
  const progress = `step ${whole(step)}` + (run.total_steps ? ` of ${whole(run.total_steps)}` : "");
  return html("div", { class: "card" },
    html("div", { class: "row" }, html("h3", {}, runName(index)), badge(run.state), html("span", { class: "quiet" }, progress)),
    run.total_steps > 0 && meter(step / run.total_steps, colour(index)),
    facts([
      ["Preset", run.preset], ["Parameters", compact(run.parameters)], ["Tokens", compact(tokens)],
      ["Training time", duration(elapsed_s)], ["Time left", run.state === "finished" ? null : duration(time_left_s)],
      ["Last loss", compact(loss)], ["Interruptions", whole(interruptions(run).length)],
    ]),
    run.notes.map(note));
}

const PROTOCOL = new Map([
  ["weights", (kind) => (kind === "ema" ? "averaged weights" : `${kind} weights`)],
  ["views", (count) => `up to ${counted(count, "view")}`],
  ["rescore_views", (count) => (count ? `rescored over ${counted(count, "view")}` : "no rescoring")],
  ["task_networks", (count) => (count ? `${counted(count, "network")} trained on each task alone` : null)],
  ["adaptation_steps", (count) => (count ? `${counted(count, "step")} of adaptation` : "no adaptation")],
  ["demonstrations_trained_on", (count) => `trained on the demonstrations of ${count ? whole(count) : "none"} of these tasks`],
  ["test_inputs_trained_on", (count) => `trained on ${count ? whole(count) : "none"} of these test inputs`],
  ["ids_trained_on", (count) => `trained on other grids under the ids of ${whole(count)} of these tasks`],
  ["too_large", (count) => (count ? `${counted(count, "test pair")} too large for the model` : null)],
  ["initialised_from", (path) => `initialised from ${path}`],
]);

function sizeTable(groups) {
  const side = ({ min_side, max_side }) => (max_side == null ? `over ${min_side - 1}` : `${min_side} to ${max_side}`);
  return table(["Largest side", "Tasks", "Score", "95% interval"],
    groups.map((group) => [side(group), whole(group.tasks), percent(group.score), group.score_interval.map(percent).join(" to ")]));
}

function scoreCard({ name, scores, notes, run: index }) {
  const protocol = scores.protocol ?? {};
  const keys = [...new Set([...PROTOCOL.keys(), ...Object.keys(protocol)])].filter((key) => protocol[key] != null);
  const phrases = keys.map((key) => (PROTOCOL.get(key) ?? ((value) => `${key} ${JSON.stringify(value)}`))(protocol[key]));
  if (protocol.demonstrations_trained_on === null) phrases.push("training data unknown");
  const [low, high] = scores.score_interval ?? [];
  const headline = scores.score == null ? quiet("These answers have no score.") : [
    html("div", { class: "row" }, html("span", { class: "headline" }, percent(scores.score)),
      html("span", { class: "quiet" }, `on ${counted(scores.tasks, "task")}`, low != null && `, 95% interval ${percent(low)} to ${percent(high)}`)),
    meter(scores.score, colour(index)),
  ];
  return html("div", { class: "card score" },
    html("div", { class: "row" }, html("h3", {}, runName(index), " on ", name), scores.step != null && html("span", { class: "quiet" }, `step ${whole(scores.step)}`)),
    headline,
    facts([
      ["Per output", percent(scores.per_output)], ["Fully solved", percent(scores.fully_solved)],
      ["First attempt", percent(scores.pass_at_1)], ["Any candidate", percent(scores.ceiling)],
      ["Validation loss", compact(scores.validation?.loss)],
    ]),
    scores.by_size && sizeTable(scores.by_size),
    quiet(scores.source != null && `Source: ${scores.source}. `, keys.length > 0 && `Protocol: ${phrases.filter(Boolean).join("; ")}.`),
    protocol.test_inputs_trained_on > 0 && note("Training held some of these test inputs, so this is not a held-out score."),
    protocol.ids_trained_on > 0 && note("Training held other grids under some of these tasks' ids. If they were generated from these tasks, this is not a held-out score."),
    notes.map(note));
}

function historyCard(index) {
  const rows = report.runs[index].events.map(({ event, step, time, details }) => [badge(event), whole(step), time, details]);
  return html("details", { class: "card", open: "" }, html("summary", {}, runName(index)),
    rows.length ? table(["Event", "Step", "Time", ""], rows) : quiet("No events were logged."));
}

function settingsCards() {
  const settings = trainingRuns.map((index) => new Map(Object.entries(report.runs[index].settings)));
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "–");
  const names = [...new Set(settings.flatMap((map) => [...map.keys()]))];
  const rows = names.map((name) => [name, ...settings.map((map) => text(map.get(name)))]);
  const differing = rows.filter(([, ...values]) => new Set(values).size > 1);
  const heads = ["Setting", ...trainingRuns.map(runName)];
  const card = (title, shown, state) =>
    shown.length > 0 && html("details", { class: "card", ...state }, html("summary", {}, title), table(heads, shown));
  return [card("Settings that differ", differing, { open: "" }), card("All settings and versions", rows, {})];
}

function showSummary() {
  addTo("runs", html("div", { class: "cards" }, trainingRuns.map(runCard)));
  const scores = allResults.map(scoreCard);
  addTo("scores", scores.length ? [
    quiet("From two attempts for each test input. The score is the mean over tasks of the share of test inputs solved."),
    html("div", { class: "cards" }, scores),
  ] : quiet("No evaluation has finished yet."));
  addTo("history", html("div", { class: "stack" }, html("div", { class: "cards" }, trainingRuns.map(historyCard)), settingsCards()));
  if (!trainingRuns.length) ["runs", "history"].forEach(dropSection);
}

showSummary();
