// The evaluation tasks. A grid is its rows of digits, joined by spaces. Cards are drawn when they come into view.

const PALETTE = ["#000000", "#0074d9", "#ff4136", "#2ecc40", "#ffdc00", "#aaaaaa", "#f012be", "#ff851b", "#7fdbff", "#870c25"];
const VERDICTS = { solved: "Solved", near_miss: "Near miss", wrong: "Wrong", wrong_size: "Wrong size", unanswered: "No answer", unknown: "Not scored" };

const rowsOf = (grid) => grid.split(" ");
const sizeOf = (grid) => `${rowsOf(grid).length}×${rowsOf(grid)[0].length}`;
const [DEMONSTRATION_ROOM, TEST_ROOM] = [120, 270];

/** The side of a cell in pixels. Grids of over 30 cells a side take more room instead of smaller cells. */
function cellFor(grids, room) {
  const sides = grids.map(rowsOf).flatMap((rows) => [rows.length, rows[0].length]);
  return Math.floor(room / Math.min(30, Math.max(10, ...sides)));
}

function crossOut(pen, left, top, side) {
  const inset = side * 0.22;
  pen.beginPath();
  for (const [from, to] of [[inset, side - inset], [side - inset, inset]]) {
    pen.moveTo(left + from, top + inset);
    pen.lineTo(left + to, top + side - inset);
  }
  for (const [paint, width] of [["#000", 0.3], ["#fff", 0.14]]) {
    Object.assign(pen, { strokeStyle: paint, lineWidth: Math.max(1, side * width), lineCap: "round" }).stroke();
  }
}

/** Cells that differ from `truth`, a grid of the same size, are crossed out. */
function drawGrid(grid, cell, truth = grid) {
  const [rows, right] = [rowsOf(grid), rowsOf(truth)];
  const pixels = Math.round(cell * devicePixelRatio);
  const rule = Math.max(1, Math.floor(devicePixelRatio));
  const [width, height] = [rows[0].length * pixels + rule, rows.length * pixels + rule];
  const canvas = html("canvas", { width, height, style: `width: ${width / devicePixelRatio}px`, role: "img", "aria-label": `${sizeOf(grid)} grid`, title: sizeOf(grid) });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#4a4f57";
  pen.fillRect(0, 0, width, height);
  rows.forEach((row, y) => [...row].forEach((digit, x) => {
    const square = [x * pixels + rule, y * pixels + rule, pixels - rule];
    pen.fillStyle = PALETTE[digit];
    pen.fillRect(...square, square[2]);
    if (digit !== right[y][x]) crossOut(pen, ...square);
  }));
  return canvas;
}

function demonstration(pair) {
  const cell = cellFor(pair, DEMONSTRATION_ROOM);
  return html("div", { class: "pair" }, drawGrid(pair[0], cell), "→", drawGrid(pair[1], cell));
}

function testRow({ attempts, wrong_cells }, [input, truth] = []) {
  const shared = cellFor([input, truth].filter(Boolean).concat(truth ? [] : attempts.filter(Boolean)), TEST_ROOM);
  const figure = (name, grid, { remark, tone = "", against } = {}) => html("figure", {},
    html("figcaption", {}, html("b", {}, name), " ", html("span", {}, sizeOf(grid)), " ", html("span", { "data-tone": tone }, remark)),
    drawGrid(grid, Math.min(shared, cellFor([grid], TEST_ROOM)), against));
  const judged = (wrong) => {
    if (!truth) return {};
    if (wrong == null) return { remark: "wrong size", tone: "wrong" };
    return wrong ? { remark: `${whole(wrong)} wrong`, tone: "wrong", against: truth } : { remark: "right", tone: "solved" };
  };
  const invalid = (index) => html("figure", {},
    html("figcaption", {}, html("b", {}, `Attempt ${index + 1}`), " ", html("span", { "data-tone": "wrong" }, "empty or not a grid")));
  return html("div", { class: "grids test" }, input && figure("Input", input),
    attempts.map((attempt, index) => (attempt ? figure(`Attempt ${index + 1}`, attempt, judged(wrong_cells[index])) : invalid(index))), truth && figure("Truth", truth));
}

function drawTask(card, answer, task) {
  const label = (text) => html("div", { class: "label" }, text);
  card.classList.add("drawn");
  fill(card, {}, [
    task && [label(task.demonstrations > task.train.length ? `The first ${task.train.length} of ${whole(task.demonstrations)} demonstrations` : "Demonstrations"), html("div", { class: "grids" }, task.train.map(demonstration))],
    answer.tests.map((test, index) => [label(answer.tests.length > 1 ? `Test ${index + 1}` : "Test"), testRow(test, task?.test[index])]),
  ]);
}

function taskCard(answer) {
  const solved = solvedTests(answer);
  return html("article", { class: "card task", "data-tone": answer.verdict },
    html("div", { class: "row" }, html("h3", {}, answer.id), badge(answer.verdict, VERDICTS[answer.verdict]),
      solved > 0 && solved < answer.tests.length && html("span", { class: "quiet" }, `${solved} of ${answer.tests.length} test inputs solved`)));
}

const taskParts = {
  menu: resultMenu("Run and set", allResults),
  filters: html("div", {}),
  search: html("input", { type: "search", placeholder: "Find a task", "aria-label": "Find a task" }),
  status: html("div", { class: "row search-status", role: "status" }),
  list: html("div", { class: "stack" }),
};

/** Says why a search shows fewer tasks than match it, with a button that shows them. */
function explainSearch(shown, hidden, matches) {
  const { filters, status } = taskParts;
  const action = (text, onclick) => Object.assign(html("button", { type: "button" }, text), { onclick });
  const elsewhere = !shown && !hidden.length && allResults.find((result) => result.answers.some(matches));
  status.replaceChildren();
  if (hidden.length) {
    const verdicts = [...new Set(hidden.map((answer) => VERDICTS[answer.verdict]))].join(", ");
    fill(status, {}, [note(`The verdict filter hides ${counted(hidden.length, "matching task")} (${verdicts}).`),
      action("Show all verdicts", () => filters.querySelector("button").click())]);
  } else if (elsewhere) {
    fill(status, {}, [note(`No task matches here, but one does in ${elsewhere.label}.`), action("Show that", () => showResult(elsewhere))]);
  } else if (!shown) {
    fill(status, {}, [quiet("No task matches.")]);
  }
}

let watcher;

function showResult(result) {
  const { menu, filters, search, list } = taskParts;
  menu.selectedIndex = allResults.indexOf(result);
  const answers = new Map(result.answers.map((answer) => [taskCard(answer), answer]));
  watcher?.disconnect();
  watcher = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting && answers.has(entry.target) && !entry.target.classList.contains("drawn"))) {
      watcher.unobserve(target);
      drawTask(target, answers.get(target), report.tasks[answers.get(target).task]);
    }
  }, { rootMargin: "800px" });
  list.replaceChildren();
  fill(list, {}, result.notes.map(note));
  for (const card of answers.keys()) watcher.observe(list.appendChild(card));

  let chosen;
  const filter = (verdict = chosen) => {
    chosen = verdict;
    const text = search.value.trim().toLowerCase();
    const matches = (answer) => [text, text.replace(/\.json$/, "")].some((part) => answer.id.toLowerCase().includes(part));
    const passes = (answer) => ["all", answer.verdict].includes(chosen);
    for (const [card, answer] of answers) card.hidden = !(passes(answer) && matches(answer));
    const found = result.answers.filter(matches);
    explainSearch(found.filter(passes).length, text ? found.filter((answer) => !passes(answer)) : [], matches);
    if (list.getBoundingClientRect().top < 0) document.getElementById("tasks").scrollIntoView();
  };
  const counts = Object.entries(VERDICTS).map(([verdict, name]) => [verdict, name, result.answers.filter((answer) => answer.verdict === verdict).length]);
  const options = [["all", "All", answers.size], ...counts.filter(([, , count]) => count)];
  filters.replaceChildren(choices(options.map(([verdict, name, count]) => [verdict, `${name} ${whole(count)}`]), filter));
  search.oninput = () => filter();
}

function goToTask(result, id) {
  taskParts.search.value = id;
  showResult(result);
  document.getElementById("tasks").scrollIntoView();
  taskParts.search.focus();
}

function showTasks() {
  if (!allResults.length) return addTo("tasks", quiet("There are no answers yet."));
  const { menu, filters, search, status, list } = taskParts;
  addTo("tasks", quiet(`Wrong cells are crossed out. A near miss has the right size, and one cell or at most ${percent(report.near_miss_share)} of them wrong. A task is filed under its worst test input.`),
    html("div", { class: "row controls" }, menu, filters, search), status, list);
  menu.onchange = () => showResult(allResults[menu.selectedIndex]);
  menu.onchange();
}

showTasks();
