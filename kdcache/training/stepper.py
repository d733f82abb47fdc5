"""One training step: gradients, and the update that they lead to."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kdcache.errors import KdcacheError, reason
from kdcache.inputs.batch import Batch
from kdcache.models.compiling import CompiledParts
from kdcache.models.placement import Placement
from kdcache.training.objective import Objective
from kdcache.training.optimizers import make_optimizers
from kdcache.training.spec import RunSpec


class Stepper:
    def __init__(
        self,
        objective: Objective,
        module: nn.Module,
        spec: RunSpec,
        placement: Placement,
    ) -> None:
        """`module` is the objective, or the wrapper that shares its gradients among ranks."""
        self.objective, self.spec, self.placement, self._module = objective, spec, placement, module
        self.optimizers = make_optimizers(objective, spec, placement)
        self._compiled = _compiled_parts(objective) if spec.compile else None
        self.scaler = torch.GradScaler(
            placement.device.type, enabled=placement.dtype == torch.float16
        )

    def backward(
        self, batch: Batch, weight: float = 1.0, synchronise: bool = True, is_usual: bool = False
    ) -> Tensor:
        """Returns each term's value. Only usual steps are compiled, as each other would be anew."""
        module = self._module
        waits = isinstance(module, DistributedDataParallel) and not synchronise
        with module.no_sync() if waits else nullcontext():  # type: ignore[operator]
            compiled = _explained(self._compiled) if self._compiled and is_usual else nullcontext()
            with self.placement.autocast(), compiled:
                loss, terms = module(batch)
            self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        return terms  # type: ignore[no-any-return]

    def update(self, rate: float) -> None:
        moving = [
            optimizer
            for optimizer in self.optimizers
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        ]
        if self.spec.clip:
            for optimizer in moving:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.spec.clip)
        for optimizer in moving:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("boost", 1)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()


def _compiled_parts(objective: Objective) -> CompiledParts:
    student, layers = objective.student, [x for x in objective.layers if x.path]
    watched = (x.path for x in layers if x.is_attention)  # every operation in it is looked at
    inner = (
        path
        for x in watched
        for path, _ in student.get_submodule(str(x)).named_modules(prefix=str(x))
    )
    return CompiledParts(student, {*inner, *(str(x.path) for x in layers)}, will_learn=True)


@contextmanager
def _explained(parts: CompiledParts) -> Iterator[None]:
    try:
        with parts.active():
            yield
    except torch._dynamo.exc.TorchDynamoException as error:
        raise KdcacheError(f"torch.compile failed ({reason(error)}). Drop --compile.") from error


def seed_step(device: torch.device, *position: int) -> None:
    """Dropout depends on the position alone, so a checkpoint needs no generator state."""
    seed = hash(position) % 2**63
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def undone(objective: Objective) -> Iterator[None]:
    """Whatever is learnt inside is forgotten."""
    state = {name: value.to("cpu", copy=True) for name, value in objective.state_dict().items()}
    weights = objective.weights.clone()
    try:
        yield
    finally:
        objective.load_state_dict(state)
        objective.weights.copy_(weights)
        objective.zero_grad()
