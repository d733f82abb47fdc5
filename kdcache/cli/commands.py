"""The commands. Their options come from `kdcache.config`; their inputs are listed here."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, Literal, get_args, get_origin

import click

import kdcache
from kdcache import config
from kdcache.cli.process import tune_process
from kdcache.progress import is_lead_process
from kdcache.report import terminal

MODEL = "timm:NAME, torchvision:NAME, hf:REPO, file.py:factory, a built-in or a run folder."
DATA = "A folder of images, a CSV file, mnist:DIR and the like, or file.py:factory."
MOVED = "Where the cache's images are, if they have moved or came from code."
FACTORY = "The factory again, for a run that was made from one."
_METAVARS = {"memory": "SIZE", "max_bytes": "SIZE", "local_copy": "SIZE"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kdcache")
def kdcache_command() -> None:
    """Distil vision models from a teacher that runs only once."""


def _needed(name: str, metavar: str, text: str, **settings: Any) -> click.Option:
    # Checked after the config file is read, since it may give the value.
    return click.Option([f"--{name}"], metavar=metavar, help=f"{text}  [required]", **settings)


def _optional(name: str, metavar: str, text: str) -> click.Option:
    return click.Option([f"--{name}"], metavar=metavar, help=text)


def _options_of(options: type[config.Options]) -> list[click.Option]:
    """Values pass through as text, and the config class parses them."""
    made = []
    for name, field in reversed(options.model_fields.items()):
        if field.description is None:
            continue
        flag, text = f"--{name.replace('_', '-')}", field.description
        kinds = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
        if (
            field.default not in (None, ())
            and field.annotation is not bool
            and "Default" not in text
        ):
            text += f" Default: {field.default}."
        if field.annotation is bool:
            made.append(click.Option([flag], is_flag=True, default=None, help=text))
        else:
            metavar = _METAVARS.get(name, "NAME" if choices else "VALUE")
            text = f"{', '.join(choices)}. {text}" if choices else text
            made.append(
                click.Option([flag], multiple=field.default == (), metavar=metavar, help=text)
            )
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
                "[required]" in (getattr(parameter, "help", "") or "")
                and parameter.name not in arguments
            ):
                raise click.MissingParameter(param=parameter, ctx=click.get_current_context())
        with redirect_stdout(sys.stderr):  # stdout is the result's, whatever a model prints
            workflow = getattr(kdcache, name.replace("-", "_"))
            tune_process()
            result = workflow(**arguments)
        if is_lead_process():
            click.echo(json.dumps(result) if as_json else show(result))

    parameters = list(inputs)
    if options:
        parameters += _options_of(options)
        parameters.append(
            _optional("config", "FILE", "A TOML file of options; those given here win.")
        )
    parameters.append(
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object.")
    )
    kdcache_command.add_command(click.Command(name, callback=run, params=parameters, help=text))


_FROM_CACHE = _needed("from-cache", "CACHE", "A folder or a URL.")
_RUN_OUT = _needed("out", "RUN", "The run folder. An unfinished run in it resumes.")
_VAL = _optional("val", "DATA", "Validation data. Default: the data's own validation split.")
_MOVED, _FACTORY = _optional("data", "DATA", MOVED), _optional("model", "MODEL", FACTORY)

_command(
    "demo",
    "Distil a small model on bundled images, and compare it with training alone.",
    [_optional("out", "DIR", "Keep the runs and the cache here. Default: a temporary folder.")],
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
        _needed("teacher", "MODEL", MODEL),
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
        _optional("html", "FILE", "Also write a page with pictures."),
        _MOVED,
    ],
    None,
    terminal.inspect,
)
_command(
    "verify",
    "Check every file and image of a cache.",
    [click.Argument(["cache"]), _optional("teacher", "MODEL", "Also run some rows again."), _MOVED],
    config.VerifyOptions,
    terminal.verify,
)
_command(
    "sweep",
    "Try a grid of students, losses, weights and temperatures on one cache, and rank them.",
    [
        _FROM_CACHE,
        _needed("student", "MODEL", f"{MODEL} Repeatable.", multiple=True),
        _needed("out", "DIR", "The folder for the runs and the table. A sweep in it resumes."),
        _MOVED,
        _optional("val", "DATA", "Rank on this data. Default: a held-out tenth of the cache."),
    ],
    config.SweepOptions,
    terminal.sweep,
)
_command(
    "evaluate",
    "Score a run, beside its teacher.",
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
    "Run a student on image files or folders.",
    [click.Argument(["run"]), click.Argument(["images"], nargs=-1, required=True), _FACTORY],
    config.RunOptions,
    terminal.predict,
)
_command(
    "export",
    "Write a run's model as one file, and check it against PyTorch.",
    [
        click.Argument(["run"]),
        _needed("format", "NAME", "onnx or safetensors."),
        _needed("out", "FILE", "The file to write."),
        _FACTORY,
        _MOVED,
        _optional("val", "DATA", "Measure the cost of --quantize here. Default: the run's own."),
    ],
    config.ExportOptions,
    terminal.export,
)
