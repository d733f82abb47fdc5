"""The commands. Their options come from `kdcache.config`; their inputs are listed here."""

import json
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click

import kdcache
from kdcache import config
from kdcache.cli.process import stdout_kept_clear, tune_process
from kdcache.progress import is_lead_process
from kdcache.report import terminal
from kdcache.tasks import task_names

MODEL = "timm:NAME, torchvision:NAME, hf:REPO, file.py:factory, a built-in or a run folder."
DATA = (
    "A folder of images, a CSV file, a file of texts, mnist:DIR and the like, or file.py:factory."
)
MOVED = "Where the cache's images are, if they have moved or came from code."
FACTORY = "The factory again, for a run that was made from one."
_OF_ONE_CALL = ("dry_run", "overwrite", "one_at_a_time", "projection")  # flags that nothing stores
_METAVARS = {"memory": "SIZE", "max_bytes": "SIZE", "local_copy": "SIZE"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kdcache")
def kdcache_command() -> None:
    """Distil vision and text models from a teacher that runs only once."""


class _Option(click.Option):
    """Its values are all collected, so that one given twice is noticed and not passed over."""

    def __init__(
        self, name: str, metavar: str, text: str, needed: bool = False, repeats: bool = False
    ) -> None:
        # A needed option is checked after the config file is read, since that may give it.
        self.needed, self.repeats = needed, repeats
        super().__init__([f"--{name}"], metavar=metavar, help=text, multiple=True)

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {"required": "required"} if self.needed else {}

    def process_value(self, ctx: click.Context, value: Any) -> Any:
        values = super().process_value(ctx, value)
        if self.repeats or not isinstance(values, tuple):
            return values
        if len(values) > 1:
            raise click.UsageError(
                f"{self.opts[0]} takes one value, and is given {len(values)} times.", ctx
            )
        return values[0] if values else None


def _needed(name: str, metavar: str, text: str, repeats: bool = False) -> click.Option:
    return _Option(name, metavar, text, True, repeats)


def _options_of(options: type[config.Options]) -> list[click.Option]:
    """Values pass through as text, and the config class parses them."""
    made: list[click.Option] = []
    for name, field in reversed(options.model_fields.items()):
        if field.description is None:
            continue
        flag, text = name.replace("_", "-"), field.description
        if field.annotation is bool:
            spelled = f"--{flag}" if name in _OF_ONE_CALL else f"--{flag}/--no-{flag}"
            made.append(click.Option([spelled], is_flag=True, default=None, help=text))
            continue
        kinds = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
        choices = tuple(task_names()) if name == "task" else choices
        if field.default not in (None, ()) and "Default" not in text:
            text += f" Default: {field.default}."
        metavar = _METAVARS.get(name, "NAME" if choices else "VALUE")
        text = f"{', '.join(choices)}. {text}" if choices else text
        made.append(_Option(flag, metavar, text, repeats=field.default == ()))
    return made


def _command(
    name: str,
    text: str,
    inputs: list[click.Parameter],
    options: type[config.Options] | None,
    show: Callable[[dict[str, Any]], str],
) -> None:
    def run(as_json: bool, **given: Any) -> None:
        arguments = {key: value for key, value in given.items() if value not in (None, ())}
        if "config" in arguments:
            arguments = config.read_toml(arguments.pop("config")) | arguments
        for parameter in inputs:
            if (
                isinstance(parameter, _Option)
                and parameter.needed
                and parameter.name not in arguments
            ):
                raise click.MissingParameter(param=parameter, ctx=click.get_current_context())
        with stdout_kept_clear():
            workflow = getattr(kdcache, name.replace("-", "_"))
            tune_process()
            result = workflow(**arguments)
        if is_lead_process():
            click.echo(json.dumps(result) if as_json else show(result))

    parameters = list(inputs)
    if options:
        parameters += _options_of(options)
        parameters.append(
            _Option("config", "FILE", "A TOML file of options; those given here win.")
        )
    parameters.append(
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")
    )
    kdcache_command.add_command(click.Command(name, callback=run, params=parameters, help=text))


_FROM_CACHE = _needed("from-cache", "CACHE", "A folder or a URL.")
_RUN_OUT = _needed("out", "RUN", "The run folder. An unfinished run in it resumes.")
_VAL = _Option("val", "DATA", "Validation data. Default: the data's own validation split.")
_MOVED, _FACTORY = _Option("data", "DATA", MOVED), _Option("model", "MODEL", FACTORY)

_command(
    "demo",
    "Distil a small model on bundled images, and compare it with training alone.",
    [_Option("out", "DIR", "Keep the runs and the cache here. Default: a temporary folder.")],
    config.DemoOptions,
    terminal.demo,
)
_command(
    "train",
    "Train a model on labels alone.",
    [_needed("model", "MODEL", MODEL), _needed("data", "DATA", DATA), _RUN_OUT, _VAL],
    config.TrainOptions,
    terminal.fitted,
)
_command(
    "layers",
    "List a model's layers and their shapes.",
    [click.Argument(["model"])],
    config.LayersOptions,
    terminal.layers,
)
_command(
    "build-cache",
    "Run a teacher once and store its outputs. Run it again to resume, grow or repair the cache.",
    [
        _needed("teacher", "MODEL", f"{MODEL} Repeat it for an ensemble.", repeats=True),
        _needed("data", "DATA", DATA),
        _needed("out", "CACHE", "A folder or a URL."),
        _VAL,
    ],
    config.BuildOptions,
    terminal.build_cache,
)
_command(
    "distill",
    "Train a student from a cache.",
    [_FROM_CACHE, _needed("student", "MODEL", MODEL), _RUN_OUT, _MOVED, _VAL],
    config.DistillOptions,
    terminal.fitted,
)
_command(
    "inspect",
    "Show what a cache holds.",
    [
        click.Argument(["cache"]),
        _Option("html", "FILE", "Also write a page with pictures."),
        _MOVED,
    ],
    None,
    terminal.inspect,
)
_command(
    "verify",
    "Check every file and image of a cache.",
    [
        click.Argument(["cache"]),
        _Option("teacher", "MODEL", "Also run some rows again.", repeats=True),
        _MOVED,
    ],
    config.VerifyOptions,
    terminal.verify,
)
_command(
    "sweep",
    "Try a grid of students, losses, weights and temperatures on one cache, and rank them.",
    [
        _FROM_CACHE,
        _needed("student", "MODEL", f"{MODEL} Repeatable.", repeats=True),
        _needed("out", "DIR", "The folder for the runs and the table. A sweep in it resumes."),
        _MOVED,
        _Option("val", "DATA", "Rank on this data. Default: a held-out tenth of the cache."),
    ],
    config.SweepOptions,
    terminal.sweep,
)
_command(
    "evaluate",
    "Score a run beside its teacher, or an ONNX export.",
    [
        click.Argument(["run"]),
        _needed("data", "DATA", f"{DATA} Its validation split, if any."),
        _FACTORY,
    ],
    config.EvaluateOptions,
    terminal.evaluate,
)
_command(
    "predict",
    "Run a student on image files, folders or texts.",
    [
        click.Argument(["run"]),
        click.Argument(["images"], nargs=-1, required=True),
        _Option("out", "DIR", "Write masks, and draw masks and boxes, here."),
        _FACTORY,
    ],
    config.PredictOptions,
    terminal.predict,
)
_command(
    "export",
    "Write a run's model for use elsewhere, and check it against PyTorch.",
    [
        click.Argument(["run"]),
        _needed("format", "NAME", "onnx, safetensors, or hf for a model of transformers or timm."),
        _needed("out", "FILE", "The file to write, or for hf the folder."),
        _FACTORY,
        _MOVED,
        _Option("val", "DATA", "Measure the cost of --quantize here. Default: the run's own."),
    ],
    config.ExportOptions,
    terminal.export,
)
