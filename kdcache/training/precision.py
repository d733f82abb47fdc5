"""Whether a run on a CPU is faster in bfloat16. Some models are, and some are far slower."""

import math
from dataclasses import replace
from time import perf_counter

import torch

from kdcache.inputs.batch import Batch
from kdcache.models.placement import Placement, has_fast_bf16
from kdcache.stream.base import Stream
from kdcache.training.objective import Objective
from kdcache.training.spec import RunSpec
from kdcache.training.stepper import seed_step, undone
from kdcache.training.world import World

_STEPS_TIMED = 3  # of each type; the first also prepares its kernels
_FEWEST_SECONDS, _FEWEST_STEPS = 20, 60  # a shorter run cannot win its trial back
_LEAST_GAIN = 1.15  # over the noise of so short a trial
_TOLERANCE = 0.05  # of each loss


def placed_for(spec: RunSpec, placement: Placement) -> Placement:
    is_chosen = spec.takes_bf16 and placement.device.type == "cpu"
    return replace(placement, dtype=torch.bfloat16) if is_chosen else placement


def bf16_pays(
    objective: Objective,
    batch: Batch,
    spec: RunSpec,
    stream: Stream,
    placement: Placement,
    world: World,
) -> bool:
    device = placement.device
    steps = spec.epochs * math.ceil(stream.rows(0) / world.size / spec.batch_size)
    is_open = spec.precision == "auto" and device.type == "cpu" and not spec.quantize

    def timed(dtype: torch.dtype) -> tuple[float, torch.Tensor]:
        seconds = []
        for _ in range(_STEPS_TIMED):
            seed_step(device, spec.seed)
            started = perf_counter()
            with Placement(device, dtype).autocast():
                loss, terms = objective.train()(batch)
            loss.backward()
            seconds.append(perf_counter() - started)
        return min(seconds), terms

    pays = False
    if is_open and steps >= _FEWEST_STEPS and has_fast_bf16(device):
        with undone(objective):
            wide, exact = timed(torch.float32)
            if wide * steps >= _FEWEST_SECONDS:
                try:
                    narrow, terms = timed(torch.bfloat16)
                    pays = wide > _LEAST_GAIN * narrow and terms.allclose(exact, _TOLERANCE, 1e-3)
                except Exception:  # the model's or a loss's code may take float32 alone
                    pays = False
    return all(world.gather(pays))
