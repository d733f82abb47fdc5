"""Running a job into a run folder: resuming or tuning, training, and the last checks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kdcache.disk import locked
from kdcache.errors import CollapsedError, KdcacheError, import_extra
from kdcache.models.placement import Placement, move, place
from kdcache.progress import say
from kdcache.report.charts import curves
from kdcache.results import FitResult
from kdcache.tasks.common.base import Scores
from kdcache.training import checks, run_folder
from kdcache.training.compression import choose_int8_layers
from kdcache.training.job import Job
from kdcache.training.loop import Loop
from kdcache.training.precision import bf16_pays, placed_for
from kdcache.training.run_folder import SEEN, TEACHER, RunWriter
from kdcache.training.spec import RunSpec
from kdcache.training.stepper import Stepper
from kdcache.training.tuning import tune
from kdcache.training.validation import Validation
from kdcache.training.world import World


def fit(job: Job, out: Path, placement: Placement, world: World) -> FitResult:
    task, network, device = job.supply.task, job.supply.student, placement.device
    _check_can_start(job, world)
    own_randomness = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with locked(out, out) if world.is_lead else nullcontext(), own_randomness, torch.enable_grad():
        if world.is_lead:
            run_folder.promote(out)
            run_folder.check_free(out, job.spec.overwrite)
        world.barrier()
        stored, folder = _resumed(job, out), run_folder.working_folder(out)
        world.barrier()
        layout = place(
            network.module, lambda x: task.call(network.module, x), network.layers.inputs.to(device)
        )
        stream, is_trained = job.stream.laid_out(layout), job.model.pretrained
        with (
            task.training(network, job.supply.targets, is_trained) as weights,
            _freezing(job.frozen),
            job.int8.attached(network.module) if job.int8 else nullcontext(),
        ):
            objective = job.objective(job.terms)
            move(objective, device, layout)
            stream = stream.reading(objective.arrays)
            batch = checks.first_batch(stream)
            if stored:
                spec, terms = stored, stored.weighted(job.terms)
            else:
                checks.trial_step(objective, batch, placement)
                if job.int8 and is_trained:
                    choose_int8_layers(job.int8, task, network, batch)
                takes_bf16 = bf16_pays(objective, batch, job.spec, stream, placement, world)
                spec = job.spec.model_copy(update={"takes_bf16": takes_bf16})
                spec, terms = tune(objective, stream, spec, placed_for(spec, placement), world)
            objective = job.objective([term for term in terms if term.weight])
            move(objective, device, layout)
            module: nn.Module = objective
            if world.size > 1:
                unused = any(world.gather(checks.trial_step(objective, batch, placement)))
                module = DistributedDataParallel(objective, find_unused_parameters=unused)
            say(f"Training with {_as_options(spec, [str(term) for term in objective.terms])}")

            run = RunWriter(out, folder, job.info, spec, bool(stored), world.is_lead)
            run.save(TEACHER, job.teacher_predictions, {})
            run.save(SEEN, job.seen, {})
            world.barrier()
            validate = None
            if job.validation:
                scored = job.validation.laid_out(layout)
                validate = Validation(task, scored, job.validation_classes, placement, world).of(
                    network
                )
            stepper = Stepper(objective, module, spec, placed_for(spec, placement))
            loop = Loop(stepper, stream.reading(objective.arrays), validate, weights, run, world)
            world.barrier()
            epochs = loop.fit()
            if problem := next(filter(None, world.gather(checks.collapse(objective, batch))), None):
                run.drop_checkpoint()
                raise CollapsedError(
                    f"The student has collapsed: it {problem}, so it was not saved. Try a lower "
                    "--lr, other losses, or a wider model."
                )
            move(network.module, device, torch.contiguous_format)
            run.save_weights("last", weights(), objective.companions())
        network.module.eval()
        run.finish(curves(epochs, task.metric))
    last = cast(Scores, epochs[-1])
    result = {
        "run": str(out),
        "task": task.name,
        "metric": task.metric,
        "parameters": job.model.parameters,
        "losses": [str(term) for term in objective.terms],
        "lr": spec.lr,
        "optimizer": spec.optimizer,
        "races": [race.model_dump() for race in spec.races],
        "epochs": epochs,
    }
    return cast(FitResult, result | {key: last[key] for key in last.keys() & {task.metric}})


def _check_can_start(job: Job, world: World) -> None:
    if job.validation:
        job.supply.task.check_extras()
    if job.spec.tensorboard:
        import_extra("torch.utils.tensorboard", "tensorboard")
    if (rows := job.stream.rows(0)) < world.size:
        raise KdcacheError(f"{rows} samples are too few for {world.size} processes.")


def _resumed(job: Job, out: Path) -> RunSpec | None:
    """The settings to go on with, if `out` holds this very job unfinished."""
    if (found := run_folder.unfinished_run(out)) is None:
        return None
    stored, info = found
    changes = stored.changes(job.spec, job.terms)
    if info.classes != job.info.classes:
        changes.append(f"the classes were {info.classes[:5]} and are now {job.info.classes[:5]}")
    if job.spec.overwrite and (changes or job.spec.given != stored.given):
        return None
    if changes:
        raise KdcacheError(
            f"{out} holds an unfinished run that this one differs from: {'; '.join(changes)}. Undo "
            "that to resume it, choose another --out, or pass --overwrite to start again."
        )
    tuned = {name: getattr(stored, name) for name in ("lr", "loss", "races", "takes_bf16")}
    return job.spec.model_copy(update=tuned)


def _as_options(spec: RunSpec, losses: Sequence[str]) -> str:
    options = [f"--optimizer {spec.optimizer}", f"--lr {spec.lr:g}"]
    options.append(f"--weight-decay {spec.weight_decay:g}")
    options += ["--precision bf16"] * spec.takes_bf16
    if losses != ["ce=1"]:
        options += [*(f"--loss {loss}" for loss in losses), f"--temperature {spec.temperature:g}"]
    return " ".join(options)


@contextmanager
def _freezing(parts: Sequence[nn.Module]) -> Iterator[None]:
    stopped = [p for part in parts for p in part.parameters() if p.requires_grad]
    for parameter in stopped:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in stopped:
            parameter.requires_grad_(True)
