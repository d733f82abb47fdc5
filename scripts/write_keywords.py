"""Write kdcache/keywords.py from the options in kdcache/config.py. Run it after changing one."""

import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from kdcache import config
from kdcache.specs import Accepts

TARGET = Path(config.__file__).with_name("keywords.py")
COMMANDS = (
    "Build",
    "Train",
    "Distill",
    "Sweep",
    "Demo",
    "Verify",
    "Layers",
    "Evaluate",
    "Predict",
    "Export",
)
HEADER = '''"""The Python calls' keywords, for editors. Written by scripts/write_keywords.py."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from kdcache.specs import Location

if TYPE_CHECKING:
    from torch import device as Device
else:
    Device = Any

type LossArgument = str | Callable[..., Any]
'''


def spelled(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return next((x.types for x in parts if isinstance(x, Accepts)), None) or spelled(parts[0])
    if origin in (Union, types.UnionType):
        return " | ".join(spelled(part) for part in parts if part is not type(None))
    if origin is Literal:
        return f"Literal[{', '.join(repr(part) for part in parts)}]".replace("'", '"')
    return f"{origin.__name__}[{', '.join(map(spelled, parts))}]" if origin else kind.__name__


def keywords() -> str:
    text = HEADER
    for command in COMMANDS:
        options = getattr(config, f"{command}Options")
        hints = get_type_hints(options, include_extras=True)
        names = {name: name for name in options.public_fields()}
        names |= {plural: name for plural, name in config.PLURALS.items() if name in names}
        text += (
            f"\n\nclass {command}Keywords(TypedDict, total=False):\n    config: Location | None\n"
        )
        text += "".join(
            f"    {key}: {spelled(hints[names[key]])} | None\n" for key in sorted(names)
        )
    return text


if __name__ == "__main__":
    TARGET.write_text(keywords())
