"""A text model together with the tokenizer and the length that it is to be given."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from kdcache.config import FitOptions, InputOptions
from kdcache.errors import KdcacheError
from kdcache.inputs.base import Prepared, Wanted
from kdcache.inputs.scan import Samples
from kdcache.inputs.source import Source
from kdcache.models import hubs
from kdcache.models.blueprints import Blueprint
from kdcache.models.loading import load_student, load_teacher
from kdcache.models.model import Model
from kdcache.models.runs import is_run, read_run
from kdcache.models.text import building
from kdcache.specs import ModelKind, TextViews, Tokenizing

USUAL_LENGTH = 512


def _no_shape() -> NoReturn:
    raise AssertionError("only a built-in image model asks")


def _kind(wanted: Wanted) -> ModelKind:
    """A fitted head reads a backbone, which for text is an encoder."""
    return wanted.kind if wanted.kind in building.KINDS else "text encoder"


def _hub_name(spec: Any) -> str:
    name = os.fspath(spec) if isinstance(spec, str | os.PathLike) else ""
    if not name.startswith("hf:") and not (name and Path(name, "config.json").is_file()):
        raise KdcacheError(
            f"A text model is hf:REPO, a folder that save_pretrained wrote with the tokenizer "
            f"beside it, or a run. {name or type(spec).__name__} is none of these."
        )
    return Blueprint.of(name, "text encoder").architecture.name


def own_tokenizing(wanted: Wanted) -> Tokenizing:
    """Without loading the model."""
    if isinstance(wanted.spec, str | os.PathLike) and is_run(Path(wanted.spec)):
        if not isinstance(stored := read_run(Path(wanted.spec)).preprocessing, Tokenizing):
            raise KdcacheError(f"{wanted.spec} is a run on images. Check --task.")
        return stored
    return hubs.load_tokenizing(_hub_name(wanted.spec), _kind(wanted))


def with_length(own: Tokenizing, options: InputOptions, stored: Tokenizing | None) -> Tokenizing:
    length = options.max_length or (
        stored.max_length if stored else min(own.max_length, USUAL_LENGTH)
    )
    if length > own.limit:
        raise KdcacheError(f"The model takes at most {own.limit} tokens. Lower --max-length.")
    return own.model_copy(update={"max_length": length})


def _prepared(model: Model, tokenizing: Tokenizing) -> Prepared[Tokenizing]:
    rows = building.body_of(model.module).get_input_embeddings().num_embeddings
    if rows < tokenizing.vocabulary:
        raise KdcacheError(
            f"{model.name} has {rows:,} token embeddings, and its tokenizer has "
            f"{tokenizing.vocabulary:,} tokens. Correct vocab_size in its config.json."
        )
    return Prepared(model, tokenizing.model_copy(update={"pooling": model.architecture.pooling}))


def for_teacher(
    wanted: Wanted,
    classes: int | None,
    weights: str | None,
    options: InputOptions,
    samples: Callable[[], Samples] | None,
    stored: Tokenizing | None,
) -> Prepared[Tokenizing]:
    tokenizing = with_length(own_tokenizing(wanted), options, stored)
    return _prepared(
        load_teacher(wanted.spec, _kind(wanted), classes, _no_shape, None, weights), tokenizing
    )


def _trainee(wanted: Wanted, classes: Sequence[str], options: FitOptions) -> Model:
    """Keeping some layers means keeping their weights."""
    is_trained = options.pretrained or (bool(options.student_layers) and not options.weights)
    model = load_student(
        wanted.spec,
        wanted.kind,
        classes,
        _no_shape,
        None,
        is_trained,
        options.seed,
        options.weights,
    )
    return building.with_layers(model, options.student_layers) if options.student_layers else model


def for_student(
    wanted: Wanted,
    classes: Sequence[str],
    options: FitOptions,
    teacher: Tokenizing,
    views: TextViews,
) -> Prepared[Tokenizing]:
    own = own_tokenizing(wanted)
    if options.max_length not in (None, teacher.max_length):
        raise KdcacheError(
            "The cache settles where texts are cut. Give --max-length to build-cache."
        )
    if own.limit < teacher.max_length:
        raise KdcacheError(
            f"The student takes at most {own.limit} tokens, and the teacher was given up to "
            f"{teacher.max_length}. Build the cache with --max-length {own.limit}."
        )
    is_shared = own.fingerprint == teacher.fingerprint
    if wanted.labels == "tokens" and not is_shared:
        raise KdcacheError(other_tokenizer(teacher, own))
    model = _trainee(wanted, classes, options)
    if wanted.kind == "text encoder" and teacher.pooling:
        model = building.pooled_like(model, teacher.pooling, options.seed)
    chosen = teacher if is_shared else own  # the teacher's holds the chat template that was used
    return _prepared(
        model, chosen.model_copy(update={"max_length": teacher.max_length, "limit": own.limit})
    )


def other_tokenizer(teacher: Tokenizing, student: Tokenizing) -> str:
    return (
        f"The student has another tokenizer ({student.vocabulary:,} tokens, {student.fingerprint}) "
        f"than the teacher ({teacher.vocabulary:,} tokens, {teacher.fingerprint}), so their tokens "
        "do not line up. Choose a student with the teacher's tokenizer."
    )


def for_learner(
    wanted: Wanted, options: FitOptions, source: Source, samples: Samples
) -> Prepared[Tokenizing]:
    tokenizing = with_length(own_tokenizing(wanted), options, None)
    return _prepared(_trainee(wanted, samples.classes, options), tokenizing)


def for_specimen(
    wanted: Wanted, weights: str | None, options: InputOptions
) -> Prepared[Tokenizing]:
    tokenizing = with_length(own_tokenizing(wanted), options, None)
    return _prepared(
        load_student(wanted.spec, wanted.kind, None, _no_shape, weights=weights), tokenizing
    )
