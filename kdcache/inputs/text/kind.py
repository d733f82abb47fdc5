"""Text, as a kind of input. A model is given (N, L) token ids, with PAD after each text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.config import InputOptions
from kdcache.errors import KdcacheError
from kdcache.inputs import splits
from kdcache.inputs.base import Input, Viewer, Wanted
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Request, Source
from kdcache.inputs.text import preparing
from kdcache.inputs.text.opening import open_source
from kdcache.inputs.text.sources import GivenTexts, TextSource
from kdcache.inputs.text.viewer import TextViewer
from kdcache.models.text.tokenizers import restore
from kdcache.padding import PAD, trimmed
from kdcache.reading import LabelKind, Reading
from kdcache.specs import TextViews, Tokenizing

_EXAMPLE_LENGTH = 23
_TEXTS_TO_SEE = 30_000


class Texts(Input[Tokenizing, TextViews]):
    name, noun = "text", "texts"
    foreign_options = ("image_size", "normalize", "pixel_range", "path_column", "jitter")
    teacher = staticmethod(preparing.for_teacher)
    student = staticmethod(preparing.for_student)
    learner = staticmethod(preparing.for_learner)
    specimen = staticmethod(preparing.for_specimen)

    def open(self, data: Any, labels: LabelKind, reading: Reading, run_code: bool = True) -> Source:
        return open_source(data, labels, reading)

    def open_held_out(self, data: Any, labels: LabelKind, reading: Reading) -> Source:
        try:
            source = open_source(data, labels, reading)
            locations = source.held_out_locations()
        except splits.NoTrainingSplitError as error:
            return open_source(error.held_out, labels, reading)
        return (
            source.validation() or open_source(locations[0], labels, reading)
            if locations
            else source
        )

    def given(self, items: Any, reading: Reading) -> Source:
        texts = [items] if isinstance(items, str) else list(items)
        if not all(isinstance(text, str) for text in texts):
            raise KdcacheError("Give a text, or a list of texts, as strings.")
        return GivenTexts(Request("those given", "class", reading), texts)

    def whole(self, source: Source, key: str) -> Any:
        raise KdcacheError("--out draws masks and boxes, and a text has none. Use --json.")

    def written(self, inputs: Tensor, preprocessing: Tokenizing) -> str:
        return str(restore(preprocessing).decode(inputs[inputs != PAD].tolist()))

    def cut_for(self, source: Source, preprocessing: Tokenizing) -> Source:
        assert isinstance(source, TextSource)
        return source.cut_for(preprocessing)

    def cut_for_model(
        self, source: Source, wanted: Wanted, options: InputOptions, stored: Tokenizing | None
    ) -> Source:
        own = preparing.own_tokenizing(wanted)
        return self.cut_for(source, preparing.with_length(own, options, stored))

    def example(self, preprocessing: Tokenizing) -> Tensor:
        """The second is shorter, so that a trace meets padding."""
        length = min(_EXAMPLE_LENGTH, preprocessing.max_length)
        ids = torch.full((2, preprocessing.max_length), PAD)
        ids[:, :length] = (
            torch.arange(2 * length).view(2, -1) * 131 + 17
        ) % preprocessing.vocabulary
        ids[1, length - 2 :] = PAD
        return ids

    def extremes(self, example: Tensor) -> Tensor:
        return example

    def other_batch(self, example: Tensor) -> Tensor:
        ids = trimmed(example)[[0, 0, 0], 1:].clone()
        ids[1], ids[2, 3:] = ids[1].flip(0), PAD
        return ids

    def to_named(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"input_ids": inputs.clamp(min=0), "attention_mask": (inputs != PAD).long()}

    def from_named(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0].masked_fill(tensors[1] == 0, PAD)

    def fitted(self, preprocessing: Tokenizing, samples: Samples) -> Tokenizing:
        return preprocessing

    def check_augment(self, augment: str, labels: LabelKind) -> str:
        if augment != "none":
            raise KdcacheError("Text is not augmented. Drop --augment.")
        return augment

    def views(self, augment: str, models: Sequence[Tokenizing], samples: Samples) -> TextViews:
        if any(model.as_options != models[0].as_options for model in models):
            raise KdcacheError("The teachers of an ensemble need one tokenizer and --max-length.")
        return TextViews()

    def viewer(
        self, preprocessing: Tokenizing, views: TextViews | None = None
    ) -> Viewer[Tokenizing]:
        return TextViewer(preprocessing)

    def customised(self, preprocessing: Tokenizing, options: Mapping[str, Any]) -> Tokenizing:
        if given := [name for name, value in options.items() if value is not None]:
            raise KdcacheError(f"{given[0]} is for images, and this cache holds text. Drop it.")
        return preprocessing

    def default_epochs(self, samples: int) -> int:
        return int(np.clip(_TEXTS_TO_SEE // samples, 3, 10))

    def training_batch(self, preprocessing: Tokenizing, samples: int) -> int:
        return 32

    def inference_batch(self, preprocessing: Tokenizing, device: torch.device) -> int:
        """Texts are mostly far shorter than the limit, and a teacher groups them by length."""
        tokens = 1 << 12 if device.type == "cpu" else 1 << 15
        return max(tokens // min(preprocessing.max_length, 32), 2)


TEXT = Texts()
