"""The names and shapes of a model's layers."""

from typing import Any, Unpack

from kdcache.config import LayersOptions
from kdcache.errors import public
from kdcache.keywords import LayersKeywords
from kdcache.models.stages import find_stages
from kdcache.results import LayerList
from kdcache.tasks import get_task


@public
def layers(model: Any, **options: Unpack[LayersKeywords]) -> LayerList:
    """Every name that `--feature` and `--loss` accept, in the order that the model runs them."""
    settings = LayersOptions.parse(options)
    task = get_task(settings.task)
    task.input.check_options(settings)
    prepared = task.input.specimen(task.wanted(model), settings.weights, settings)
    found = task.trace(prepared)
    stages = find_stages(found)
    return {
        "model": prepared.model.name,
        "input": list(found.inputs.shape[1:]),
        "parameters": prepared.model.parameters,
        "layers": [
            {
                "name": name,
                "shape": list(layer.shape),
                "layout": layer.layout.kind,
                "stage": layer in stages,
            }
            for name, layer in found.by_name.items()
        ],
    }
