"""Finding out early that a run cannot work, and at its end that it has not."""

from contextlib import closing
from itertools import chain

import torch
from torch import Tensor

from kdcache.errors import KdcacheError, reason
from kdcache.inputs.batch import Batch
from kdcache.models.placement import Placement, evaluating, is_out_of_memory
from kdcache.stream.base import Stream
from kdcache.training.objective import Objective
from kdcache.training.stepper import undone

_FEWEST_ALIVE = 0.05  # of an embedding's values
_ROWS_TO_JUDGE = 8


def first_batch(stream: Stream) -> Batch:
    with closing(stream.batches(0)) as batches:
        first = next(batches)
        return next((batch for batch in chain([first], batches) if not batch.is_untaught), first)


def trial_step(objective: Objective, batch: Batch, placement: Placement) -> bool:
    """A step that changes nothing. Returns whether some parameter got no gradient."""
    name = objective.network.layers.model_name
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    if not any(parameter.requires_grad for parameter in objective.student.parameters()):
        raise KdcacheError(f"{name} has no parameter left to train. Check --freeze.")
    _check_logits(objective)
    with undone(objective):
        try:
            with placement.autocast():
                values = objective.train().values(batch)
            for term, value in zip(objective.terms, values, strict=True):
                if not value.requires_grad:
                    raise KdcacheError(
                        f"The loss {term.label} cannot move: it does not depend on any parameter "
                        f"of {name} that is trained. Check --freeze, and that nothing is detached."
                    )
                if placement.dtype != torch.float16 and not value.isfinite():
                    raise KdcacheError(f"The loss {term.label} is not finite on the first batch.")
            torch.stack(values).sum().backward()
        except KdcacheError:
            raise
        except Exception as error:  # the model's code can raise anything
            if is_out_of_memory(error):
                raise KdcacheError(
                    f"{name} runs out of memory on a batch of {len(batch)}. Lower --batch-size, "
                    "and make up for it with --accumulate."
                ) from None
            raise KdcacheError(
                f"{name} cannot train on a batch of shape {tuple(batch.inputs.shape)} "
                f"({reason(error)}). Raise --batch-size or --image-size."
            ) from error
        if not any(p.grad is not None and p.grad.any() for p in objective.student.parameters()):
            labels = ", ".join(term.label for term in objective.terms)
            raise KdcacheError(
                f"The loss {labels} cannot move: its gradient is zero for all of {name}. Choose "
                "other losses or layers."
            )
        return any(parameter.grad is None for parameter in trained)


def _check_logits(objective: Objective) -> None:
    task, network = objective.task, objective.network
    logits = task.logits(network.layers.output, network.classes)
    if logits is None or task.activation != "softmax" or logits.min() < 0:
        return
    if torch.allclose(logits.sum(1).float(), torch.ones(()).to(logits.device), atol=1e-4):
        raise KdcacheError(
            f"{network.layers.model_name} gives probabilities, and the losses take logits. Remove "
            "its last softmax."
        )


def collapse(objective: Objective, batch: Batch) -> str | None:
    """How the trained student fails to tell samples apart, if it does."""
    task, network = objective.task, objective.network
    with evaluating(network.module):
        if task.is_open_set:
            outputs: Tensor | None = task.predictor(network)(batch.inputs)
        else:
            outputs = task.logits(task.call(network.module, batch.inputs), network.classes)
    if outputs is None:
        return None
    if not outputs.isfinite().all():
        return "gives values that are not finite"
    if len(batch.inputs.flatten(1).unique(dim=0)) < _ROWS_TO_JUDGE:
        return None
    outputs = outputs.flatten(1).float()
    alive = outputs.std(0) > 1e-6 * outputs.abs().mean(0)
    if not alive.any():
        return "gives the same output for every sample"
    if task.is_open_set and alive.float().mean() < _FEWEST_ALIVE:
        return f"has an embedding in which only {int(alive.sum())} of {len(alive)} values vary"
    return None
