"""A small run folder, with one task for each verdict."""

import json

from arcring.files import write_json
from arcring.report import page
from arcring.report.answers import TaskStore
from arcring.telemetry.records import MetricsLog, log_event, write_status

MARKUP = '</script><img src=x onerror="window.broken=1">&amp;$data'
TRUTH = [[1] * 10] * 4


def with_wrong_cells(count):
    return [[2] * count + [1] * (10 - count), *TRUTH[1:]]


ATTEMPTS = {
    "second-try": [([[0]], TRUTH)],
    "close": [(with_wrong_cells(2), with_wrong_cells(9))],
    "far": [(with_wrong_cells(3), [[0]])],
    "half": [(TRUTH, TRUTH), ([[0]], [[1] * 4] * 10)],
    MARKUP: [(TRUTH, TRUTH)],
}


def write_run(folder, steps=20, set_name="eval"):
    pair = {"input": [[3, 4]], "output": TRUTH}
    source = folder / "tasks.json"
    write_json(source, {name: {"train": [pair], "test": [pair] * len(tests)} for name, tests in ATTEMPTS.items()})
    config = {"format": 1, "settings": {"lr": steps / 1000, MARKUP: MARKUP}, "preset": MARKUP, "total_steps": 30}
    write_json(folder / "config.json", config)
    log = MetricsLog(folder, 0)
    for step in range(1, steps + 1):
        metrics = {"loss": 1 / step, "solved": 1, "examples": 4, "time_forward": 1.0, "time_backward": 3.0}
        metrics |= {f"loss_{MARKUP}": -step} if step > 2 else {}
        log.write({"kind": "train", "step": step, "tokens": 1000 * step, "elapsed_s": 60.0 * step, **metrics})
    log.write({"kind": "evaluation", "step": steps, "name": set_name, "score": 0.5})
    log.close()
    for event, step in [("start", 0), ("preempted", 4), ("resume", 4), ("resume", 8)]:
        log_event(folder, event, step, reason=MARKUP)
    write_status(folder, "running")
    results = folder / "results" / set_name
    submission = {name: [{"attempt_1": a, "attempt_2": b} for a, b in tests] for name, tests in ATTEMPTS.items()}
    write_json(results / "submission.json", submission)
    scores = {"score": 0.5, "fully_solved": 0.4, "tasks": 5, "protocol": {"views": 8, "test_inputs_trained_on": 2}}
    write_json(results / "scores.json", {"format": 1, "step": steps, "source": str(source), **scores})
    return folder


def make_blind(run, **summary):
    """Make it a run that was evaluated without solutions. Returns a file of its tasks that has them."""
    source, solutions = run / "tasks.json", run / "solved.json"
    tasks = json.loads(source.rename(solutions).read_text())
    for task in tasks.values():
        task["test"] = [{"input": pair["input"]} for pair in task["test"]]
    write_json(source, tasks)
    (run / "results/eval/scores.json").unlink()
    write_json(run / "results/eval/protocol.json", {"format": 1, "step": 20, "source": str(source), **summary})
    return solutions


def write_candidates(folder):
    """The tasks, submission and candidates of a solve. The right grids rank 2nd, 3rd, nowhere and 1,501st of 2,000."""
    wrong = [[list(map(int, str(number)))] for number in range(1000, 3000)]
    ranked = {
        "solved": [[wrong[0], TRUTH, wrong[1]]],
        "third": [[with_wrong_cells(1), wrong[0], TRUTH, with_wrong_cells(3)], [wrong[0]]],
        "deep": [[*wrong[:1500], TRUTH, *wrong[1501:]]],
        "skipped": [[]],
    }
    pair, lines, answers = {"input": [[3, 4]], "output": TRUTH}, [], {name: [] for name in ranked}
    for name, tests in ranked.items():
        for test, grids in enumerate(tests):
            figures = {"log_probability": -0.5, "rescored_log_probability": -1.25 if name == "third" else None}
            candidates = [{"grid": grid, "votes": len(grids) - at, **figures} for at, grid in enumerate(grids)]
            lines.append(json.dumps({"task": name, "test": test, "candidates": candidates}) + "\n")
            attempts = grids[:2] or [[[0, 0], [0, 0]]]
            answers[name].append({"attempt_1": attempts[0], "attempt_2": attempts[-1]})
    tasks, submission, candidates = (folder / name for name in ("set.json", "answers.json", "candidates.jsonl"))
    write_json(tasks, {name: {"train": [pair], "test": [pair] * len(tests)} for name, tests in ranked.items()})
    write_json(submission, answers)
    candidates.write_text("".join(lines))
    return tasks, submission, candidates


def gather(*paths, tasks=None, candidates=()):
    return page.gather(paths, TaskStore(tasks and str(tasks)), candidates)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)
