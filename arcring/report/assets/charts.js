// The curves. A chart shows each of its metrics from every series of the given kinds that has it.

const LEARNING = ["train", "validation"];
const allSeries = report.runs.flatMap((run, index) => run.curves.map((series) => ({ ...series, run: index })));
const LOSS_TERMS = new Set(
  allSeries.flatMap(({ metrics }) => Object.keys(metrics)).filter((name) => name.startsWith("loss_")),
);
const CHARTS = [
  { title: "Loss", kinds: LEARNING, metrics: { loss: "" }, log: true },
  ...[...LOSS_TERMS].map((name) => ({
    title: `Loss term ${name.slice("loss_".length)}`,
    kinds: LEARNING,
    metrics: { [name]: "" },
    free: true,
  })),
  {
    title: "Score of generated answers",
    kinds: ["evaluation"],
    format: scoreText,
    tickFormat: compact,
    metrics: {
      score: "",
      model_score: "model alone",
      joint_score: "with task networks",
      networks_score: "task networks alone",
      leaked_score: "leaked tasks",
    },
  },
  { title: "Solved, teacher-forced (not a score)", kinds: LEARNING, metrics: { solved: "" }, format: percent },
  { title: "Target tokens right", kinds: LEARNING, metrics: { top1: "" }, format: percent, free: true },
  { title: "Learning rate", metrics: { lr: "" } },
  { title: "Gradient norm", metrics: { grad_norm: "" }, log: true },
  { title: "Log-partition of the logits", metrics: { log_z_mean: "mean", log_z_max: "largest" }, free: true },
  { title: "Weight norm", metrics: { weight_norm: "" }, free: true },
  { title: "Update norm over weight norm", metrics: { update_ratio: "" }, log: true },
  { title: "Tokens a second", metrics: { tokens_per_s: "" } },
  { title: "Share of peak", metrics: { peak_share: "" }, format: percent },
  {
    title: "Time by phase",
    format: percent,
    metrics: { time_forward: "forward", time_backward: "backward", time_optimizer: "optimizer", time_data: "data" },
  },
  {
    title: "Memory of rank 0",
    format: gigabytes,
    metrics: {
      memory_peak: "peak",
      memory_allocated: "allocated",
      memory_reserved: "reserved",
      memory_fragmented: "fragmented",
      memory_resident: "resident",
    },
  },
  { title: "GPU use", metrics: { gpu_use: "" }, format: percent },
  { title: "GPU power", metrics: { gpu_power_w: "" }, format: orDash((watts) => `${compact(watts)} W`) },
];
const DASHES = ["none", "6 3", "1.5 3", "9 3 1.5 3", "3 6"];
const PLOT = { width: 420, height: 210, left: 52, right: 404, top: 10, bottom: 186 };
const manyRuns = trainingRuns.length > 1;

/** With one run, colour tells a chart's lines apart. With several, colour is the run and dashes do that. */
function linesOf({ kinds = ["train"], metrics }) {
  const linesOfSeries = (series) =>
    Object.keys(metrics)
      .filter((metric) => series.metrics[metric])
      .map((metric) => {
        const label = [kinds.length > 1 && series.kind, series.name, metrics[metric]].filter(Boolean).join(" ");
        return { run: series.run, series, label, ...series.metrics[metric] };
      });
  const lines = kinds.flatMap((kind) => allSeries.filter((series) => series.kind === kind)).flatMap(linesOfSeries);
  const labels = [...new Set(lines.map((line) => line.label))];
  const styleOf = (label, run) => {
    const place = labels.indexOf(label);
    return manyRuns
      ? { paint: run == null ? "var(--quiet)" : colour(run), dash: DASHES[place % DASHES.length] }
      : { paint: colour(place), dash: "none" };
  };
  return {
    lines: lines.map((line) => ({ ...line, ...styleOf(line.label, line.run) })),
    legend: labels.filter(Boolean).map((label) => ({ label, ...styleOf(label) })),
  };
}

function extent(lists, keep = () => true) {
  const values = lists.flat().filter((value) => value != null && keep(value));
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

function roundTicks(low, high, unit = 1, smallest = 0) {
  const rough = Math.max((high - low) / 6 / unit, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power * unit;
  const first = Math.ceil(low / gap - 1e-9);
  return Array.from({ length: Math.floor(high / gap + 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function verticalScale(chart, lines) {
  const values = lines.flatMap((line) => [line.mean, line.low ?? [], line.high ?? []]);
  const between = (from, to) => (value) => PLOT.bottom - ((value - from) / (to - from)) * (PLOT.bottom - PLOT.top);
  let [low, high] = extent(values, (value) => value > 0);
  if (chart.log && high > 10 * low) {
    const [from, to] = [Math.log10(low), Math.log10(high)];
    const factors = to - from < 2.5 ? [1, 2, 5] : [1];
    const ticks = roundTicks(Math.floor(from), to, 1, 1).flatMap((power) =>
      factors.map((factor) => factor * 10 ** power),
    );
    const place = (value) => between(from, to)(Math.log10(Math.max(value, low)));
    return { place, ticks: ticks.filter((tick) => tick >= low && tick <= high) };
  }
  [low, high] = extent(values);
  if (!chart.free && !chart.log) low = Math.min(low, 0);
  const margin = high - low > 1e-3 * Math.abs(high) ? 0.04 * (high - low) : 0.05 * Math.abs(high) || 1;
  [low, high] = [low === 0 ? 0 : low - margin, high + margin];
  return { place: between(low, high), ticks: roundTicks(low, high) };
}

function horizontalScale(axis) {
  const end = Math.max(extent(allSeries.map((series) => series[axis]))[1], 0) || 1;
  const [unit, name] = axis === "elapsed_s" ? timeUnit(end) : [1];
  return {
    place: (value) => PLOT.left + (value / end) * (PLOT.right - PLOT.left),
    ticks: roundTicks(0, end, unit, name ? 0 : 1),
    format: name ? (value) => `${significant(value / unit)} ${name}` : compact,
  };
}

function drawLine(line, axis, x, y) {
  const spot = (index, values) =>
    `${x.place(line.series[axis][index]).toFixed(1)},${y.place(values[index]).toFixed(1)}`;
  const path = (values) => line.known.map((index) => spot(index, values));
  const style = `fill: none; stroke: ${line.paint}; stroke-linejoin: round; stroke-linecap: round`;
  const means = path(line.mean);
  const band = line.low && [...path(line.low), ...path(line.high).reverse()];
  return [
    band &&
      svg("polygon", { points: band.join(" "), style: `fill: ${line.paint}; stroke: ${line.paint}`, opacity: 0.16 }),
    svg("polyline", { points: means.join(" "), style, "stroke-width": 1.5, "stroke-dasharray": line.dash }),
    means.length <= 30 && svg("path", { d: means.map((point) => `M${point}h0`).join(""), style, "stroke-width": 5 }),
  ];
}

function drawFrame(chart, axis, x, y) {
  const format = chart.tickFormat ?? chart.format ?? compact;
  const marks = report.runs.flatMap(interruptions).filter((event) => event[axis] != null);
  return [
    y.ticks.map((tick) => [
      svg("line", { class: "rule", x1: PLOT.left, x2: PLOT.right, y1: y.place(tick), y2: y.place(tick) }),
      svg("text", { x: PLOT.left - 6, y: y.place(tick) + 3.5, "text-anchor": "end" }, format(tick)),
    ]),
    x.ticks.map((tick) =>
      svg("text", { x: x.place(tick), y: PLOT.bottom + 16, "text-anchor": "middle" }, x.format(tick)),
    ),
    marks.map((event) => {
      const at = x.place(event[axis]);
      // Hundreds of full-height marks would hide the curves.
      const y1 = marks.length > 20 ? PLOT.bottom - 8 : PLOT.top;
      return svg("line", { class: "event", "data-tone": event.event, x1: at, x2: at, y1, y2: PLOT.bottom });
    }),
  ];
}

const POSITIONS = {
  step: (step) => `step ${whole(step)}`,
  tokens: (tokens) => `${whole(tokens)} tokens`,
  elapsed_s: (seconds) => duration(seconds, 4),
};

/** The line's value that is nearest to `at`, a horizontal place in the plot. */
function reading(chart, line, axis, x, at) {
  const distance = (index) => Math.abs(x.place(line.series[axis][index]) - at);
  const index = line.known.reduce((best, other) => (distance(other) < distance(best) ? other : best));
  const value = (chart.format ?? compact)(line.mean[index]);
  const position = POSITIONS[axis](line.series[axis][index]);
  const words = [manyRuns && report.runs[line.run].name, line.label, line.low ? "around" : "at", position];
  return html("div", {}, dot(line.paint), html("b", {}, value), " ", words.filter(Boolean).join(" "));
}

/** Shows the values under the pointer or finger, or at the point that the keys have moved to. */
function addReadout(plot, tip, chart, lines, axis, x) {
  const cursor = svg("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom, visibility: "hidden" });
  const places = lines.flatMap((line) => line.known.map((index) => x.place(line.series[axis][index])));
  const stops = [...new Set(places)].sort((a, b) => a - b);
  let stop = stops.length - 1;
  plot.append(cursor);
  const show = (at) => {
    fill(cursor, { x1: at, x2: at, visibility: "visible" }, []);
    tip.replaceChildren(...lines.map((line) => reading(chart, line, axis, x, at)));
    tip.setAttribute("style", at > PLOT.width / 2 ? "left: 12px" : "right: 12px");
  };
  const hide = () => {
    tip.replaceChildren();
    cursor.setAttribute("visibility", "hidden");
  };
  plot.onpointerdown = plot.onpointermove = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    show(Math.min(Math.max(((clientX - box.left) / box.width) * PLOT.width, PLOT.left), PLOT.right));
  };
  const showKeyboardStop = () => plot.matches(":focus-visible") && show(stops[stop]);
  plot.onpointerleave = ({ pointerType }) => {
    // A finger leaves as soon as it lifts, so its values stay until the next touch.
    if (pointerType === "touch") return addEventListener("pointerdown", hide, { capture: true, once: true });
    hide();
    showKeyboardStop();
  };
  plot.onfocus = showKeyboardStop;
  plot.onblur = hide;
  plot.onkeydown = (event) => {
    if (event.key === "Escape") return hide();
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    stop = Math.min(Math.max(stop + move, 0), stops.length - 1);
    show(stops[stop]);
  };
}

function legendKey({ label, paint, dash }) {
  const stroke = svg("path", { d: "M0,4H22", style: `stroke: ${paint}`, "stroke-width": 2, "stroke-dasharray": dash });
  return html("span", {}, svg("svg", {}, stroke), label);
}

function chartCard(chart, axis, x) {
  const { lines: all, legend } = linesOf(chart);
  const known = (line) =>
    [...line.mean.keys()].filter((index) => line.mean[index] != null && line.series[axis][index] != null);
  const lines = all.map((line) => ({ ...line, known: known(line) })).filter((line) => line.known.length);
  if (!lines.length) return null;
  const y = verticalScale(chart, lines);
  const attributes = {
    class: "plot",
    viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
    role: "application",
    tabindex: 0,
    "aria-roledescription": "chart",
    "aria-label": `${chart.title}. The arrow keys read its values.`,
  };
  const curves = lines.map((line) => drawLine(line, axis, x, y));
  const plot = svg("svg", attributes, drawFrame(chart, axis, x, y), curves);
  const tip = html("div", { class: "tip", role: "status" });
  addReadout(plot, tip, chart, lines, axis, x);
  const keys = html("div", { class: "row legend quiet" }, legend.map(legendKey));
  return html("div", { class: "card chart" }, html("h3", {}, chart.title), keys, plot, tip);
}

function showCurves() {
  if (!trainingRuns.length) return dropSection("curves");
  if (!allSeries.length) return addTo("curves", quiet("No step has been logged yet."));
  const cards = html("div", { class: "cards charts" });
  const axes = choices(Object.entries({ step: "Step", tokens: "Tokens", elapsed_s: "Time" }), draw);
  function draw(axis) {
    const x = horizontalScale(axis);
    markPressed(axes, axis);
    const charts = CHARTS.map((chart) => chartCard(chart, axis, x));
    refill(cards, charts);
  }
  draw("step");
  const names = manyRuns && trainingRuns.map((index) => html("span", {}, runName(index)));
  const meaning = quiet(
    "A long curve is the mean of neighbouring log lines, shaded from the lowest to the highest. ",
    "Dotted marks are interruptions. ",
    "To read a chart's values, point at it, touch it, or tab to it and use the arrow keys.",
  );
  addTo("curves", meaning, html("div", { class: "row controls" }, axes, names), cards);
}

showCurves();
