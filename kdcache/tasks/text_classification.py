from kdcache.tasks.classification import Classification
from kdcache.tasks.common.text import TextTask


class TextClassification(TextTask, Classification):
    name = "text-classification"
    model_kind = "text classifier"
    heads = ("teacher", "probe", "subset")


TASK = TextClassification()
