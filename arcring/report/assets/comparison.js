// Two results on the tasks that they share: which only one of them solves, and whether that is more than chance.

const SIGNIFICANCE = 0.05;
const solvedTests = (answer) => answer.tests.filter((test) => test.verdict === "solved").length;

/** The answers to tasks that have all their solutions and have not leaked, by the task's identity. */
function scoredAnswers(result) {
  const isScored = (task) => task?.test.length > 0 && task.test.every((pair) => pair.length === 2);
  const answers = result.answers.filter((answer) => !answer.leaked && isScored(report.tasks[answer.task]));
  return new Map(answers.map((answer) => [report.tasks[answer.task].identity, answer]));
}

/** The shares are added without rounding, as Python's `fsum` does, so that the same answers have the same score. */
function scoreOf(answers) {
  const scale = 2 ** 100;
  const shares = answers.map((answer) => BigInt((solvedTests(answer) / answer.tests.length) * scale));
  return Number(shares.reduce((sum, share) => sum + share, 0n)) / scale / answers.length;
}

/** The exact two-sided sign test: the chance that a fair coin splits wins + losses at least this unevenly. */
function signTest(wins, losses) {
  const tosses = wins + losses;
  let [logTerm, tail] = [-tosses * Math.LN2, 0];
  for (let heads = 0; heads <= Math.min(wins, losses); heads++) {
    tail += Math.exp(logTerm);
    logTerm += Math.log((tosses - heads) / (heads + 1));
  }
  return Math.min(1, 2 * tail);
}

/** The task is the unit, since its test inputs are not independent. `pairs` holds both answers to each task. */
function compare(pairs) {
  const ahead = [0, 1].map((side) => pairs.filter((pair) => solvedTests(pair[side]) > solvedTests(pair[1 - side])));
  const scores = [0, 1].map((side) => scoreOf(pairs.map((pair) => pair[side])));
  return { ahead, scores, p: signTest(ahead[0].length, ahead[1].length) };
}

function conclusion({ ahead, p }) {
  const value = p < 1e-6 ? "p < 0.000001" : `p = ${significant(p, 2)}`;
  return (
    `The first does better on ${counted(ahead[0].length, "task")} and the second on ${whole(ahead[1].length)}. ` +
    `That is ${p < SIGNIFICANCE ? "more than chance" : "within chance"} (exact sign test, ${value}).`
  );
}

function aheadCard(result, side, pairs, score) {
  const share = (answer) => `${solvedTests(answer)}/${answer.tests.length}`;
  const link = (pair) => {
    const [own, other] = [pair[side], pair[1 - side]];
    const shares = own.tests.length > 1 && ` (${share(own)} against ${share(other)})`;
    return button([own.id, shares], () => openTask(result, own.id));
  };
  const list = (title, shown) => [
    label(`${title}: ${whole(shown.length)}`),
    html("div", { class: "choices ids" }, shown.map(link)),
  ];
  const solved = pairs.filter((pair) => pair[side].verdict === "solved");
  const partly = pairs.filter((pair) => pair[side].verdict !== "solved");
  const remark = aside(`${scoreText(score)} on these tasks`, hasTaskNetworks(result.scores) && ", with task networks");
  return html(
    "div",
    { class: "card ahead" },
    row(html("h3", {}, runName(result.run), " on ", result.name), remark),
    list("Tasks that only this one solves", solved),
    partly.length > 0 && list("Unsolved tasks where it has more test inputs right", partly),
  );
}

function leftOutNote(first, second) {
  const counts = `Left out: ${counted(first, "task")} of the first and ${whole(second)} of the second`;
  return note(`${counts}, which the other lacks, has with other tests or was trained on.`);
}

function absentNote(pairs) {
  const answered = pairs.filter((pair) => !pair[0].absent && !pair[1].absent);
  const lacks = `A submission lacks ${whole(pairs.length - answered.length)} of these tasks, which count as unsolved. `;
  const rest = `Take only the ${whole(answered.length)} that both answer. ${conclusion(compare(answered))}`;
  return answered.length < pairs.length && note([lacks, answered.length > 0 && rest]);
}

function comparisonOf(results) {
  const [first, second] = results.map(scoredAnswers);
  const shared = [...first.keys()].filter((identity) => second.has(identity));
  const pairs = shared.map((identity) => [first.get(identity), second.get(identity)]);
  if (!pairs.length) return note("These two have no task in common with the same id, test inputs and solutions.");
  const outcome = compare(pairs);
  const leftOut = [first.size - pairs.length, second.size - pairs.length];
  const cards = results.map((result, side) => aheadCard(result, side, outcome.ahead[side], outcome.scores[side]));
  return [
    html(
      "p",
      { class: "conclusion" },
      `On ${counted(pairs.length, "task")} in common. `,
      html("b", {}, conclusion(outcome)),
    ),
    leftOut.some(Boolean) && leftOutNote(...leftOut),
    absentNote(pairs),
    html("div", { class: "cards" }, cards),
  ];
}

/** The earliest two of `results` that share a task. */
function firstComparable(results) {
  const holders = new Map();
  for (const [index, result] of results.entries()) {
    for (const identity of scoredAnswers(result).keys()) {
      const holder = holders.get(identity) ?? index;
      if (results[holder].run !== result.run) return [holder, index];
      holders.set(identity, holder);
    }
  }
  return [0, results.findIndex((result) => result.run !== results[0].run)];
}

function showComparison() {
  const results = allResults.filter((result) => scoredAnswers(result).size);
  if (new Set(results.map((result) => result.run)).size < 2) return dropSection("comparison");
  const menus = ["First result", "Second result"].map((name) => resultMenu(name, results));
  const body = html("div", {});
  const update = () => refill(body, comparisonOf(menus.map((menu) => results[menu.selectedIndex])));
  for (const [side, selectedIndex] of firstComparable(results).entries()) {
    Object.assign(menus[side], { selectedIndex, onchange: update });
  }
  update();
  const meaning = quiet(
    "A result does better on a task if it solves more of its test inputs. Leaked tasks are left out. ",
    `"More than chance" means p < ${SIGNIFICANCE}. `,
    "The test covers the choice of tasks, not the variation between seeds.",
  );
  addTo("comparison", meaning, row(menus[0], "against", menus[1]), body);
}

showComparison();
