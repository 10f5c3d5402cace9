"""`--eval-only`: measure a checkpoint. It takes no lock and writes only results, so it is safe beside a live run."""

import logging
from dataclasses import replace
from functools import partial

from arcring.attention.check import check_kernels
from arcring.checkpoint.record import RunRecord
from arcring.config.request import Request
from arcring.config.settings import Settings
from arcring.errors import UserError
from arcring.files import require_writable, user_path
from arcring.inference.loading import read_checkpoint
from arcring.inference.results import refuse_foreign_results
from arcring.runtime.device import configure_arithmetic
from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.world import Topology, World
from arcring.tasks.corpus import Corpus
from arcring.tasks.splits import EvalSet, Splits
from arcring.telemetry.console import phase
from arcring.training.evaluation import Evaluator
from arcring.training.setup import MODEL_SETTINGS, continued_settings, report_changes, run_folder

logger = logging.getLogger(__name__)


def evaluate_checkpoint(
    request: Request, world: World, topology: Topology, stop_signal: StopSignal
) -> tuple[Reason, int]:
    """Returns what stopped the work, or `Reason.NONE`, and the checkpoint's step."""
    launch = request.launch
    with phase("load the checkpoint"):
        path = user_path(launch.checkpoint or run_folder(launch))
        choose_settings = partial(continued_settings, request, fixed=MODEL_SETTINGS)
        try:
            checkpoint, saved, loaded = read_checkpoint(path, world, choose_settings, stop_signal)
        except Stopped as stop:
            logger.info("%s by %s while the checkpoint was being read", stop.reason.state, stop.reason)
            return stop.reason, 0
    settings = loaded.settings
    logger.info("evaluating %s (preset %s) at step %d", checkpoint.path, saved.config or "none", checkpoint.step)
    if launch.rewind is not None:
        logger.warning(
            "--eval-only changes no run, so --rewind %s is not used. To evaluate an earlier step, give --checkpoint "
            "one of those that `arcring checkpoints` lists.",
            launch.rewind,
        )
    report_changes(saved.settings, settings)
    configure_arithmetic(settings.speed, world.device)
    check_kernels(world.device, loaded.dtype, settings.model.head_dim)
    stored_average = checkpoint.manifest.get("averaged", False)
    averaged = stored_average or (settings.inference.use_ema and any(n.startswith("ema.") for n in checkpoint.shapes))
    try:
        with phase("load the data"):
            sets, corpus = world.on_all_unless_stopped(lambda: _load_data(saved, settings, world.is_main), stop_signal)
        record = replace(saved, settings=settings)
        evaluator = Evaluator(record, sets, corpus, world, topology, stop_signal)
        world.on_main(lambda: require_writable(evaluator.results_dir, "--results-dir"))
        for each in sets:
            world.on_main(partial(refuse_foreign_results, evaluator.results_dir / each.name))
        wanted = [(kind, each.name) for each in sets for kind in ("validation", "evaluation")]
        evaluator.measure(loaded.weights, averaged, checkpoint.step, wanted, lambda kind, **metrics: None)
        logger.info("the results are in %s", evaluator.results_dir)
    except Stopped as stop:
        logger.info("%s by %s; the same command goes on from here", stop.reason.state, stop.reason)
        return stop.reason, checkpoint.step
    return Reason.NONE, checkpoint.step


def _load_data(saved: RunRecord, settings: Settings, with_corpus: bool) -> tuple[list[EvalSet], Corpus | None]:
    data = settings.data if settings.data.holdout else replace(settings.data, train_data=())
    sets = [each.subset(settings.evaluation.eval_max_tasks) for each in Splits.load(data).eval_sets]
    if not sets:
        raise UserError("there is nothing to evaluate. Give --eval-data, such as arc1:eval or a folder of tasks.")
    return sets, _training_corpus(saved, settings) if with_corpus else None


def _training_corpus(saved: RunRecord, settings: Settings) -> Corpus | None:
    """What the model was trained on, from where it was then or where the command says that it is now."""
    for data in dict.fromkeys([saved.settings.data, settings.data]):
        try:
            splits = Splits.load(data if data.train_on_eval_demos else replace(data, eval_data=()))
            corpus = splits.corpus(settings.model.max_side, saved.excluded)
        except UserError:
            continue
        if corpus.fingerprint == saved.data_fingerprint:
            return corpus
    logger.warning("the run's training data has moved or changed, so the scores cannot say what of the set it held")
    return None
