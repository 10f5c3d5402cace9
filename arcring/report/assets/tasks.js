// The evaluation tasks. A grid is its rows of digits, joined by spaces. Cards are drawn when they come into view.

const PALETTE = "#000000 #0074d9 #ff4136 #2ecc40 #ffdc00 #aaaaaa #f012be #ff851b #7fdbff #870c25".split(" ");
const VERDICTS = {
  solved: "Solved",
  near_miss: "Near miss",
  wrong: "Wrong",
  wrong_size: "Wrong size",
  unanswered: "No answer",
  unknown: "Not scored",
};
const FILTERS = { all: "All", ...VERDICTS, outvoted: "Outvoted", leaked: "Leaked" };

const rowsOf = (grid) => grid.split(" ");
const sizeOf = (grid) => `${rowsOf(grid).length}×${rowsOf(grid)[0].length}`;
const [DEMONSTRATION_ROOM, CANDIDATE_ROOM, TEST_ROOM] = [120, 180, 270];

/** The side of a cell in pixels. Grids of over 30 cells a side take more room instead of smaller cells. */
function cellFor(grids, room) {
  const sides = grids.map(rowsOf).flatMap((rows) => [rows.length, rows[0].length]);
  return Math.floor(room / Math.min(30, Math.max(10, ...sides)));
}

function crossOut(pen, left, top, side) {
  const inset = side * 0.22;
  pen.beginPath();
  for (const [from, to] of [
    [inset, side - inset],
    [side - inset, inset],
  ]) {
    pen.moveTo(left + from, top + inset);
    pen.lineTo(left + to, top + side - inset);
  }
  for (const [paint, width] of [
    ["#000", 0.3],
    ["#fff", 0.14],
  ]) {
    Object.assign(pen, { strokeStyle: paint, lineWidth: Math.max(1, side * width), lineCap: "round" }).stroke();
  }
}

/** Cells that differ from `truth`, a grid of the same size, are crossed out. */
function drawGrid(grid, cell, truth = grid) {
  const [rows, right] = [rowsOf(grid), rowsOf(truth)];
  const pixels = Math.round(cell * devicePixelRatio);
  const rule = Math.max(1, Math.floor(devicePixelRatio));
  const [width, height] = [rows[0].length * pixels + rule, rows.length * pixels + rule];
  const canvas = html("canvas", {
    width,
    height,
    style: `width: ${width / devicePixelRatio}px`,
    role: "img",
    "aria-label": `${sizeOf(grid)} grid`,
    title: sizeOf(grid),
  });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#4a4f57";
  pen.fillRect(0, 0, width, height);
  rows.forEach((row, y) =>
    [...row].forEach((digit, x) => {
      const square = [x * pixels + rule, y * pixels + rule, pixels - rule];
      pen.fillStyle = PALETTE[digit];
      pen.fillRect(...square, square[2]);
      if (digit !== right[y][x]) crossOut(pen, ...square);
    }),
  );
  return canvas;
}

function demonstration(pair) {
  const cell = cellFor(pair, DEMONSTRATION_ROOM);
  return html("div", { class: "pair" }, drawGrid(pair[0], cell), "→", drawGrid(pair[1], cell));
}

const size = (grid) => [" ", html("span", {}, sizeOf(grid))];
const remark = (text, tone = "wrong") => [" ", html("span", { "data-tone": tone }, text)];
const figure = (name, remarks, ...content) =>
  html("figure", {}, html("figcaption", {}, html("b", {}, name), remarks), content);

function support({ votes, log_probability, rescored_log_probability, network_votes, network_log_probability }) {
  const voted = (count, noun, mean) => counted(count, noun) + (mean == null ? "" : `, log p ${compact(mean)}`);
  const lines = [
    voted(votes, "vote", log_probability),
    rescored_log_probability != null && `rescored log p ${compact(rescored_log_probability)}`,
    network_votes > 0 && voted(network_votes, "network vote", network_log_probability),
  ];
  return lines.filter(Boolean).map((line) => html("div", { class: "quiet support" }, line));
}

/** An attempt or another candidate. `wrong` counts its wrong cells, if it has the size of `truth`. */
function answerFigure(name, grid, wrong, truth, cell, candidate) {
  if (!grid) return figure(name, remark("empty or not a grid"));
  const verdict = wrong === 0 ? remark("right", "solved") : remark(wrong ? `${whole(wrong)} wrong` : "wrong size");
  const canvas = drawGrid(grid, cell, wrong ? truth : grid);
  return figure(name, [size(grid), truth && verdict], canvas, candidate && support(candidate));
}

function testRow({ attempts, wrong_cells, candidates = [] }, [input, truth] = []) {
  const shared = cellFor([input, ...(truth ? [truth] : attempts)].filter(Boolean), TEST_ROOM);
  const cell = (grid) => Math.min(shared, cellFor([grid], TEST_ROOM));
  const attempt = (grid, at) =>
    answerFigure(`Attempt ${at + 1}`, grid, wrong_cells[at], truth, cell(grid), candidates[at]);
  const given = (name, grid) => grid && figure(name, size(grid), drawGrid(grid, cell(grid)));
  return html("div", { class: "grids test" }, given("Input", input), attempts.map(attempt), given("Truth", truth));
}

function otherCandidates({ candidates = [], more_candidates: more }, [, truth] = []) {
  const figures = candidates.slice(2).map((each) => {
    const cell = cellFor([each.grid], CANDIDATE_ROOM);
    return answerFigure(`Rank ${whole(each.rank)}`, each.grid, each.wrong_cells, truth, cell, each);
  });
  const title = "Other candidates" + (more ? ` (${whole(more)} more not shown)` : "");
  return figures.length > 0 && [label(title), html("div", { class: "grids candidates" }, figures)];
}

function demonstrations({ train, demonstrations: total }) {
  const title = total > train.length ? `The first ${train.length} of ${whole(total)} demonstrations` : "Demonstrations";
  return [label(title), html("div", { class: "grids" }, train.map(demonstration))];
}

function drawTask(card, answer) {
  const task = report.tasks[answer.task];
  const test = (test, index) => [
    label(answer.tests.length > 1 ? `Test ${index + 1}` : "Test"),
    testRow(test, task?.test[index]),
    otherCandidates(test, task?.test[index]),
  ];
  card.classList.add("drawn");
  fill(card, {}, [task && demonstrations(task), answer.tests.map(test)]);
}

const isOutvoted = (answer) => answer.tests.some((test) => test.outvoted);

function taskCard(answer) {
  const [solved, tests] = [solvedTests(answer), answer.tests.length];
  const heading = row(
    html("h3", {}, answer.id),
    answer.leaked && badge("leaked", FILTERS.leaked),
    badge(answer.verdict, VERDICTS[answer.verdict]),
    isOutvoted(answer) && badge("outvoted", FILTERS.outvoted),
    solved > 0 && solved < tests && aside(`${solved} of ${tests} test inputs solved`),
  );
  return html("article", { class: "card task", "data-tone": answer.verdict }, heading);
}

// What the list shows is kept in the browser's history, so that Back, Forward and a reload restore it.

let view = { result: 0, filter: "all", search: "", task: null };
let listed = { result: null, cards: new Map() };
const taskParts = {
  menu: resultMenu("Run and set", allResults),
  filters: html("div", {}),
  search: html("input", { type: "search", placeholder: "Find a task", "aria-label": "Find a task" }),
  status: html("div", { class: "row search-status", role: "status" }),
  list: html("div", { class: "stack" }),
};
const drawer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting && listed.cards.has(target) && !target.matches(".drawn"))
        drawTask(target, listed.cards.get(target));
    }
  },
  { rootMargin: "800px" },
);

/** A leaked task is filed apart, so that the counts of verdicts agree with the score. */
const filedUnder = (answer) => (answer.leaked ? "leaked" : answer.verdict);
const filtersOf = (answer) => ["all", filedUnder(answer), isOutvoted(answer) && "outvoted"];
const passes = (answer, filter = view.filter) => filtersOf(answer).includes(filter);

function matchesSearch({ id }) {
  const text = view.search.trim().toLowerCase();
  return [text, text.replace(/\.json$/, "")].some((part) => id.toLowerCase().includes(part));
}

function listResult(result) {
  listed = { result, cards: new Map(result.answers.map((answer) => [taskCard(answer), answer])) };
  drawer.disconnect();
  refill(taskParts.list, result.notes.map(note));
  for (const card of listed.cards.keys()) drawer.observe(taskParts.list.appendChild(card));
  const count = (filter) => result.answers.filter((answer) => passes(answer, filter)).length;
  // Every result has the same buttons, so that a filter can stay when another result is chosen.
  const used = new Set(allResults.flatMap((each) => each.answers.flatMap(filtersOf))).add("all");
  const options = Object.keys(FILTERS)
    .filter((filter) => used.has(filter))
    .map((filter) => [filter, `${FILTERS[filter]} ${whole(count(filter))}`]);
  refill(
    taskParts.filters,
    choices(options, (filter) => changeView({ filter })),
  );
}

/** Says why the list shows fewer tasks than one would expect, with a button that shows them. */
function explanation() {
  if (view.task != null) return button("Show the list of tasks", () => changeView({ task: null }, true));
  const found = listed.result.answers.filter(matchesSearch);
  const hidden = found.filter((answer) => !passes(answer));
  if (view.search.trim() && hidden.length) {
    const names = [...new Set(hidden.map((answer) => FILTERS[filedUnder(answer)]))].join(", ");
    const text = `The verdict filter hides ${counted(hidden.length, "matching task")} (${names}).`;
    return [note(text), button("Show all verdicts", () => changeView({ filter: "all" }))];
  }
  const elsewhere = allResults.findIndex((result) => result.answers.some(matchesSearch));
  if (!found.length && elsewhere >= 0) {
    const text = `No task matches here, but one does in ${allResults[elsewhere].label}.`;
    return [note(text), button("Show that", () => changeView({ result: elsewhere }, true))];
  }
  return found.length === hidden.length && quiet("No task matches.");
}

function showView() {
  const { menu, filters, search, status } = taskParts;
  const isOneTask = view.task != null;
  if (listed.result !== allResults[view.result]) listResult(allResults[view.result]);
  for (const [card, answer] of listed.cards) {
    card.hidden = isOneTask ? answer.id !== view.task : !(passes(answer) && matchesSearch(answer));
  }
  menu.selectedIndex = view.result;
  search.value = view.search;
  filters.hidden = search.hidden = isOneTask;
  markPressed(filters, view.filter);
  refill(status, explanation());
}

/** With `isStep`, Back undoes this change. */
function changeView(changes, isStep = false) {
  view = { ...view, ...changes };
  history[isStep ? "pushState" : "replaceState"](view, "");
  showView();
  if (taskParts.list.getBoundingClientRect().top < 0) document.getElementById("tasks").scrollIntoView();
}

function restoreView() {
  // A link of the header makes an entry with no view, and a page that was made again may have fewer results.
  if (allResults[history.state?.result]) view = history.state;
  history.replaceState(view, "");
  showView();
}

function openTask(result, id) {
  changeView({ result: allResults.indexOf(result), task: id }, true);
  document.getElementById("tasks").scrollIntoView();
  taskParts.status.querySelector("button").focus();
}

function showTasks() {
  if (!allResults.length) return addTo("tasks", quiet("There are no answers yet."));
  const { menu, filters, search, status, list } = taskParts;
  const meaning = quiet(
    "Wrong cells are crossed out. A task is filed under its worst test input. ",
    `A near miss has the right size, and one cell or at most ${percent(report.near_miss_share)} of them wrong.`,
    allResults.some((result) => result.answers.some(isOutvoted)) &&
      " In an outvoted task, a right grid was a candidate but not an attempt.",
    allResults.some((result) => hasTaskNetworks(result.scores)) &&
      " Where task networks vote, the attempts are the joint ones.",
  );
  addTo("tasks", meaning, html("div", { class: "row controls" }, menu, filters, search), status, list);
  menu.onchange = () => changeView({ result: menu.selectedIndex });
  search.oninput = () => changeView({ search: search.value }, view.search === "");
  addEventListener("popstate", restoreView);
  restoreView();
}

showTasks();
