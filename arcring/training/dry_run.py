"""`--dry-run`: the plan of a run, with nothing trained and nothing written."""

from arcring.checkpoint import open_checkpoint
from arcring.config.request import Request
from arcring.data.batches import micro_batch
from arcring.model.cost import training_flops
from arcring.model.transformer import Transformer
from arcring.runtime.topology import Topology
from arcring.runtime.world import World
from arcring.training.setup import Setup, find_parent, prepare, run_folder

SAMPLED_EPISODES = 1000


def print_plan(request: Request, world: World, topology: Topology) -> None:
    def describe() -> str:
        folder = run_folder(request.launch)
        has_checkpoint = any(folder.glob("AtomicDirectory_checkpoint_*"))
        checkpoint = open_checkpoint(folder).path if has_checkpoint else None
        setup = prepare(request, checkpoint, find_parent(request, resuming=has_checkpoint))
        return "\n".join(f"{name:<24}{value}" for name, value in _plan(setup, topology).items())

    plan = world.on_main(describe)
    if world.is_main:
        print(plan)


def _plan(setup: Setup, topology: Topology) -> dict[str, str]:
    settings, schedule, position = setup.record.settings, setup.schedule, setup.position
    model = Transformer(settings.model, 1 + len(setup.record.task_keys))
    lengths = [episode.lengths(settings.model) for episode in setup.sampler.episodes(0, SAMPLED_EPISODES)]
    encoder, decoder = (sum(each) / len(lengths) for each in zip(*lengths, strict=True))
    episodes = setup.total_steps * schedule.epoch_size / schedule.steps_per_epoch
    plan = {
        "parameters": f"{sum(each.numel() for each in model.parameters()):,}",
        "training data": f"{setup.sampler.corpus.pairs:,} pairs of {schedule.tasks:,} tasks",
        "evaluation sets": ", ".join(f"{each.name} ({len(each.tasks)} tasks)" for each in setup.eval_sets) or "none",
        "steps": f"{setup.total_steps:,} ({position.step:,} done), {schedule.steps_per_epoch:,} an epoch",
        "episodes a step": f"{schedule.step_size:,}",
        "tokens an episode": f"about {encoder:,.0f} encoder and {decoder:,.0f} decoder",
        "tokens in all": f"about {episodes * (encoder + decoder):.3g}",
        "FLOP in all": f"about {episodes * training_flops(settings.model, lengths) / len(lengths):.3g}",
        "ranks": f"{topology.rings} x {topology.ring_size} (data x ring), layout {topology.layout}",
    }
    span = next(schedule.spans(position.step_start, position.cursor))
    first = setup.sampler.episodes(span.start, span.stop)
    for rank in range(topology.rings * topology.ring_size):
        place = Topology(topology.rings, topology.ring_size, rank, topology.layout)
        passes = micro_batch(first, model.tokenizer, place, settings.speed.token_budget).passes
        shares = ", then ".join(f"{len(each.encoder):,} + {len(each.decoder):,}" for each in passes)
        plan[f"rank {rank}, next batch"] = f"{shares} tokens (encoder + decoder)"
    return plan
