"""The names and shapes of a model's layers."""

from typing import Any

from kdcache.config import LayersOptions
from kdcache.models.loading import choose_preprocessing, load_student, load_teacher
from kdcache.tasks import TASKS

_EXAMPLE_CLASSES, _EXAMPLE_SHAPE, _USUAL_SIZE = 10, (3, (32, 32)), (224, 224)


def layers(model: Any, **options: Any) -> dict[str, Any]:
    """Every name that `--feature` and `--loss` accept, in the order that the model runs them."""
    settings = LayersOptions.parse(options)
    task, size = TASKS[settings.task], settings.image_size
    if settings.weights:
        loaded = load_teacher(
            model, task.model_kind, None, lambda: _EXAMPLE_SHAPE, size, settings.weights
        )
    else:  # untrained, so that nothing is downloaded
        classes = (
            None if str(model).startswith(("timm:", "torchvision:", "hf:")) else _EXAMPLE_CLASSES
        )
        loaded = load_student(model, task.model_kind, classes, lambda: _EXAMPLE_SHAPE, size)
    known = loaded.preprocessing
    size = size or (known.size if known else loaded.architecture.size) or _USUAL_SIZE
    preprocessing = choose_preprocessing(loaded, size, ((0.0,) * 3, (1.0,) * 3), None)
    found = task.trace(loaded.module, preprocessing, loaded.name)
    stages = found.stages()
    return {
        "model": loaded.name,
        "input": [preprocessing.channels, *size],
        "parameters": loaded.parameters,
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
