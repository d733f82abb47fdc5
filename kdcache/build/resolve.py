"""From the options, the teachers and the data to the one spec that says what a cache means."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.build import audit, outputs
from kdcache.build import classes as naming
from kdcache.build.classes import Names
from kdcache.build.embedding import choose_views
from kdcache.build.panel import Panel, load, owner, weights_place
from kdcache.build.request import Request
from kdcache.build.sameness import check_same_logits, check_same_teachers
from kdcache.build.teacher import Feature, Teacher
from kdcache.errors import KdcacheError, unknown
from kdcache.inputs.source import UnreadableError, read_names
from kdcache.losses.catalogue import get_recipe
from kdcache.models.placement import Placement
from kdcache.progress import say
from kdcache.store.manifest import LOGITS
from kdcache.store.spec import FITTED_HEADS, KEPT_OPTIONS, CacheSpec, LogitsSpec, TeacherSpec
from kdcache.stream.encodings import make_encoding

_SAMPLES_TRIED = 4


@dataclass(frozen=True)
class _Reading:
    """What was found out about one teacher's logits."""

    output: str
    gives: outputs.Gives
    names: Names | None


def resolve(
    request: Request, placement: Placement, stack: ExitStack
) -> tuple[Panel, list[Feature]]:
    """The teachers with their spec, and the features that this build asks of them.

    Scanning the data can take long, so all that can be refused without it is refused first.
    """
    options, task, previous = request.options, request.task, request.previous
    augment = task.input.check_augment(
        options.augment or request.source.default_augment, task.labels
    )
    _check_request(request)
    teachers = [_load(request, number, placement, stack) for number in range(len(request.named))]
    if previous:
        check_same_teachers(request, teachers, augment)
    real = [_some_inputs(request, teacher) for teacher in teachers]
    readings = _read_logits(request, teachers, real)
    roles = [
        _choose_layers(request, n, teacher, bool(readings)) for n, teacher in enumerate(teachers)
    ]
    features = _choose_features(request, teachers, roles, bool(readings))
    for number, teacher in enumerate(teachers):
        own = [feature for feature in features if feature.prefix == teacher.prefix]
        outputs.check_repeats(
            teacher, real[number], own, readings[number].output if readings else None
        )

    samples = request.samples
    preprocessings = [
        before.preprocessing
        if (before := request.before(n))
        else task.input.fitted(t.preprocessing, samples)
        for n, t in enumerate(teachers)
    ]
    classes: Sequence[str] = _fitted_classes(request)
    label_map: Sequence[int] = range(len(request.classes))
    logits: list[LogitsSpec | None] = [None] * len(teachers)
    if readings and task.unnamed_logits:
        logits = [
            LogitsSpec(output=x.output, gives=x.gives, names=None, names_from=None)
            for x in readings
        ]
    elif readings:
        found = [_in_checked_order(request, *pair) for pair in zip(teachers, readings, strict=True)]
        names = [teacher.name for teacher in teachers]
        classes, label_map, orders = naming.arrange(
            found, request.classes, request.head == "subset", names
        )
        logits = [
            LogitsSpec(
                output=x.output, gives=x.gives, names=own.names, names_from=own.origin, order=order
            )
            for x, own, order in zip(readings, found, orders, strict=True)
        ]
    has_logits = bool(readings) or request.head in FITTED_HEADS
    kept: dict[str, Any] = {name: getattr(options, name) for name in KEPT_OPTIONS}
    spec = CacheSpec(
        task=task.name,
        input=task.input.name,
        labels=task.labels,
        teachers=[
            _describe(
                request, n, teacher, preprocessing=preprocessings[n], logits=logits[n], **roles[n]
            )
            for n, teacher in enumerate(teachers)
        ],
        views=choose_views(request, augment, preprocessings, placement.device),
        reading=request.source.settled(),
        classes=classes,
        label_map=label_map,
        val=previous.spec.val if previous else None,
        **kept | {"head": request.head, "logits": options.logits if has_logits else "none"},
    )
    panel = Panel(teachers, spec)
    if previous:
        check_same_logits(request, spec)
    if readings and len(teachers) > 1 and not (previous or options.allow_low_accuracy):
        audit.check_each_teacher(request, panel)
    return panel, features


def _check_request(request: Request) -> None:
    options, task, head, source = request.options, request.task, request.head, request.source
    if not source.listing.keys:
        raise KdcacheError(f"There are no {source.unit} in {source}. Check the path.")
    if head not in task.heads:
        raise unknown(f"head for {task.name}", head, task.heads)
    if head in ("probe", "subset") and len(request.classes) < task.fewest_classes:
        raise KdcacheError(f"--head {head} needs labels, of {task.fewest_classes} or more classes.")
    if options.prompt is not None and (head != "zero-shot" or "{}" not in options.prompt):
        raise KdcacheError("--prompt is for --head zero-shot, and needs a {} for the class's name.")
    if options.logits == "none" and head != "teacher":
        raise KdcacheError(f"--head {head} makes logits, and --logits none drops them. Give one.")
    if options.logits != "none":
        make_encoding(task.logits_encoding(options.logits), (1,), -1)  # refuses an unknown name
    get_recipe(options.recipe or task.recipe)


def _load(request: Request, number: int, placement: Placement, stack: ExitStack) -> Teacher:
    # Under any other head, a factory's classes are its own business.
    classes = (len(request.classes) or None) if request.head == "teacher" else None
    teacher = load(
        stack,
        request.named[number],
        number,
        request.task,
        placement,
        request.head in FITTED_HEADS,
        classes,
        lambda: request.samples,
        request.before(number),
    )
    if request.head == "zero-shot" and teacher.model.zero_shot is None:
        raise KdcacheError(
            f"--head zero-shot needs a CLIP or SigLIP model from Hugging Face, without --weights, "
            f"and {teacher.name} is not one. With some labels, use --head probe."
        )
    return teacher


def _some_inputs(request: Request, teacher: Teacher) -> Tensor:
    """A few real samples from all through the data, as the teacher takes them."""
    source, viewer = request.source, request.task.input.viewer(teacher.preprocessing)
    keys, decoded = source.listing.keys, []
    for position in np.unique(np.linspace(0, len(keys) - 1, _SAMPLES_TRIED).astype(int)):
        with suppress(UnreadableError):  # the scan names them all
            decoded.append(
                viewer.decode(source, keys[position], source.read(keys[position]))[viewer.plane]
            )
    if not decoded:
        return teacher.example
    decoded *= 2 if len(decoded) == 1 else 1
    planes = {viewer.plane: torch.from_numpy(np.stack(decoded)).to(teacher.placement.device)}
    parameters = viewer.draw(np.random.default_rng(0), np.ones((len(decoded), 2)))
    return viewer.render(planes, parameters, teacher.layout)


def _read_logits(
    request: Request, teachers: Sequence[Teacher], real: Sequence[Tensor]
) -> list[_Reading]:
    """One for each teacher, or none if the cache is not to hold their own logits."""
    options, task, data = request.options, request.task, request.classes
    if request.head in FITTED_HEADS or options.logits == "none":
        return []
    if task.unnamed_logits:
        return [_Reading(task.unnamed_logits, "logits", None) for _ in teachers]
    is_stored = bool(request.previous and LOGITS in request.previous.planned.arrays)
    is_optional = (
        task.is_open_set and not (options.logits or is_stored) and request.head == "teacher"
    )
    readings = []
    for number, teacher in enumerate(teachers):
        found = None
        if teacher.candidates and (data or not is_optional):
            found = _read_teacher(request, number, teacher, real[number], is_optional)
        if found:
            readings.append(found)
        elif is_optional:
            if data:
                say("Caching embeddings without logits: the teacher has none for these classes.")
            return []
        elif options.logits or task.labels_are_placed or not (options.feature or options.recipe):
            raise KdcacheError(
                f"{teacher.name} gives no {task.name} logits. Pass --head probe to fit some to "
                "your labels, or check --task: embedding needs none."
            )
        else:
            return []
    return readings


def _read_teacher(
    request: Request, number: int, teacher: Teacher, real: Tensor, is_optional: bool
) -> _Reading | None:
    own, task, data = request.named[number].options, request.task, request.classes
    stored = before.logits if (before := request.before(number)) else None
    stated = len(
        read_names(own.teacher_classes)
        if own.teacher_classes
        else teacher.model.class_names or data
    )
    widths = {stated, 1} if stated == 2 else {stated}
    if (
        is_optional
        and not teacher.model.class_names
        and not widths & set(map(task.classes_in, teacher.candidates.values()))
    ):
        return None
    named = own.teacher_output or (stored and (stored.output or next(iter(teacher.candidates))))
    output = outputs.choose_output(teacher, named or None, widths)
    assert output
    count = task.classes_in(teacher.candidates[output])
    is_binary = count == 1 and task.activation == "softmax"

    def renames() -> dict[str, int]:
        assert request.previous
        return naming.find_renames(request.previous, request.table, request.samples)

    names = naming.find_names(
        teacher.model, count + is_binary, own.teacher_classes, stored, data, request.source, renames
    )
    if not names.fits:
        if is_optional:
            return None
        raise naming.unmatched_error(names, data, teacher.name)
    gives = own.teacher_gives or (stored.gives if stored else None)
    if not (gives or stored):
        outputs.check_trained_for(teacher)
    gives = gives or outputs.find_gives(teacher, output, real)
    if is_binary and not (names.names or gives == "probabilities" or request.options.task):
        raise KdcacheError(
            f"{teacher.name} gives one value, which may be a sigmoid's logit or a quantity. Name "
            "its two classes with --teacher-classes FILE, the negative one first, or pass --task "
            "regression."
        )
    return _Reading(output, gives, names)


def _in_checked_order(request: Request, teacher: Teacher, reading: _Reading) -> Names:
    names, data = reading.names, request.classes
    assert names
    before = request.previous and request.previous.spec.teachers[0].logits
    is_assumed = names.origin == "data" and not (before and before.names)
    other = naming.other_order(data) if request.task.labels == "class" else None
    if not is_assumed or not other or request.source.numbers_are_meant:
        return names
    labels, predicted = audit.some_answers(request, teacher, reading.output)
    with suppress(*[KdcacheError] * request.options.allow_low_accuracy):
        order = naming.settle_order(data, other, labels, predicted, teacher.name)
        return replace(names, names=order, matched=[order.index(name) for name in data])
    return names


def _choose_layers(
    request: Request, number: int, teacher: Teacher, has_logits: bool
) -> dict[str, str | None]:
    """The teacher's embedding, and the array that a fitted head reads."""
    task, named, before = (
        request.task,
        request.named[number].options.embedding_layer,
        request.before(number),
    )
    is_fitted = request.head in FITTED_HEADS
    if before and not named:
        return {"embedding": before.embedding, "probed": before.probed}
    layer = teacher.layers[named].name if named else None
    if task.labels_are_placed:
        layer = layer or (outputs.choose_patches(teacher) if is_fitted else None)
    elif layer is None:
        widths = map(task.classes_in, teacher.candidates.values())
        is_classifier = has_logits or len(request.classes) in widths
        purpose = "probe" if is_fitted else "embedding" if task.is_open_set else None
        layer = outputs.choose_embedding(teacher, is_classifier, purpose)
    probed = f"{teacher.prefix}{layer}:{task.probe_form}" if is_fitted else None
    return {"embedding": layer, "probed": probed}


def _choose_features(
    request: Request,
    teachers: Sequence[Teacher],
    roles: Sequence[dict[str, str | None]],
    has_logits: bool,
) -> list[Feature]:
    options, task, previous, embedding = (
        request.options,
        request.task,
        request.previous,
        roles[0]["embedding"],
    )
    shares = get_recipe(options.recipe or task.recipe)
    if previous and options.recipe == previous.spec.recipe:
        shares = ()  # what the recipe needs was chosen when it was first named
    elif options.feature and not options.recipe:
        shares = tuple(share for share in shares if share.loss == "embedding")
    names = [*options.feature, *(role["probed"] for role in roles if role["probed"])]
    names += [f"{embedding}:pooled"] if task.is_open_set else []
    features = [owner(teachers, name).feature(name) for name in names]
    features += teachers[0].recipe_features(shares, embedding)
    has_logits |= request.head in FITTED_HEADS
    if len(teachers) > 1 and not has_logits:
        raise KdcacheError(
            "An ensemble is the mean of its teachers' probabilities, and these give none. Pass "
            "--head probe, or give one --teacher."
        )
    if not (has_logits or features or previous):
        raise KdcacheError("There is nothing to cache: no logits and no --feature. Ask for one.")
    return features


def _fitted_classes(request: Request) -> Sequence[str]:
    """A zero-shot head can take its names from a file, and then needs no labels."""
    if request.head != "zero-shot" or request.classes:
        return request.classes
    file, previous = request.named[0].options.teacher_classes, request.previous
    names = read_names(file) if file else previous.spec.classes if previous else ()
    if len(names) < 2:
        raise KdcacheError(
            "--head zero-shot needs the names of two or more classes. Put the images in class "
            "folders, or list the names with --teacher-classes FILE."
        )
    return names


def _describe(request: Request, number: int, teacher: Teacher, **resolved: Any) -> TeacherSpec:
    resolved["weights_file"] = weights_place(request.named[number], request.files)
    if before := request.before(number):
        return before.model_copy(update=resolved)
    model = teacher.model
    return TeacherSpec(
        name=model.name,
        weights=teacher.weights,
        response=teacher.response,
        parameters=model.parameters,
        bytes=model.bytes,
        latency_ms=teacher.latency_ms(),
        anchors=request.task.anchors(teacher.layers),
        asked_classes=model.architecture.classes if model.architecture.is_code else None,
        **resolved,
    )
