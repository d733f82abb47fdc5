"""A task supplies a model's targets, its loss on labels and its metrics."""

from kdcache.specs import TaskName
from kdcache.tasks.base import Task
from kdcache.tasks.classification import Classification
from kdcache.tasks.detection import Detection
from kdcache.tasks.embedding import Embedding
from kdcache.tasks.segmentation import Segmentation

TASKS: dict[TaskName, Task] = {
    task.name: task for task in (Classification(), Embedding(), Segmentation(), Detection())
}
