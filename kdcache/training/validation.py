"""Scoring a model on held-out data, each sample once however many ranks there are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from kdcache.inputs.batch import Batch
from kdcache.models.placement import Placement, evaluating
from kdcache.progress import progress
from kdcache.stream.base import Stream
from kdcache.tasks.common.base import Network, Predictor, Scores, Task
from kdcache.training.world import World


@dataclass
class Validation:
    task: Task
    stream: Stream
    classes: Sequence[str]
    placement: Placement
    world: World

    def observe(
        self, module: nn.Module, predict: Predictor, keep: Callable[[Any, Batch], Any] | None = None
    ) -> list[Any]:
        """What `keep`, by default the task, takes from each batch's prediction."""
        rows, world = self.stream.rows(0), self.world
        first, last = (rows * rank // world.size for rank in (world.rank, world.rank + 1))
        edges = np.append(np.arange(first, last, self.stream.batch_size), last)
        observations = []
        with evaluating(module), progress("Evaluating", last - first) as advance:
            for batch in self.stream.between(0, edges):
                with self.placement.autocast():
                    prediction = predict(batch.inputs)
                observations.append((keep or self.task.observe)(prediction, batch))
                advance(len(batch))
        return [item for items in world.gather(observations) for item in items]

    def of(self, network: Network) -> Callable[[], Scores]:
        """What scores the network as it is at the time."""
        predict = self.task.predictor(network)
        return lambda: self.task.score(self.observe(network.module, predict), self.classes)
