"""Which of a model's layers end its stages."""

import posixpath

from kdcache.models.taps import PENULTIMATE, Layer, Layers


def find_stages(traced: Layers) -> list[Layer]:
    """The backbone's last layer at each resolution, or a few evenly spaced token blocks."""
    layers = [x for x in traced.by_name.values() if x.path and x.name != PENULTIMATE]
    hub_trunk = f"{getattr(traced.module, 'base_model_prefix', '')}."  # Hugging Face
    for prefix in ("backbone.body.", "backbone.features.", "backbone.", hub_trunk, "encoder."):
        if inside := [layer for layer in layers if layer.name.startswith(prefix)]:
            layers = inside
            break
    if blocks := _token_blocks(layers, "sequence"):  # the same depths, however deep the model
        return [blocks[i] for i in sorted({max(len(blocks) // 2 - 1, 0), len(blocks) - 1})]
    maps = [
        layer
        for layer in layers
        if layer.layout.kind in ("chw", "hwc") and layer.is_whole_output and max(layer.grid) > 1
    ]
    blocks = _token_blocks(layers, "tokens")
    if len({layer.grid for layer in blocks}) > 1:
        maps = blocks
    elif blocks and len({layer.grid for layer in maps}) < 3:
        return blocks[::-1][:: max(len(blocks) // 4, 1)][:4][::-1]
    if not maps:
        return []
    coarsest = min(maps, key=lambda layer: (layer.grid, -layer.depth))
    maps = [layer for layer in maps if layer.depth <= coarsest.depth]
    ends = [_stage_end(maps, grid) for grid in {layer.grid for layer in maps}]
    stages: list[Layer] = []
    for layer in sorted(ends, key=lambda layer: layer.depth):
        # An attention matrix has the shape of a map, but does not fit the falling resolutions.
        if not stages or layer.grid < stages[-1].grid:
            stages.append(layer)
    return stages


def _stage_end(maps: list[Layer], grid: tuple[int, ...]) -> Layer:
    """A bottleneck block starts at the resolution before its own, and that start ends no stage.

    So layers are grouped by the module that they share with the next change of resolution, and the
    largest group is taken to be the stage.
    """
    alike = [layer for layer in maps if layer.grid == grid]
    following = next((layer for layer in maps if layer.depth > alike[-1].depth), None)
    if following is None:
        return alike[-1]
    groups: dict[str, list[Layer]] = {}
    for layer in alike:
        paths = (x.name.replace(".", "/") for x in (layer, following))
        groups.setdefault(posixpath.commonpath(paths), []).append(layer)
    return max(groups.values(), key=len)[-1]


def _token_blocks(layers: list[Layer], kind: str) -> list[Layer]:
    """The numbered siblings, such as blocks.0 to blocks.11, that give tokens."""
    families: dict[str, list[Layer]] = {}
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        if layer.layout.kind == kind and last[-1:].isdecimal():
            families.setdefault(parent, []).append(layer)
    return min(families.items(), key=lambda f: (f[0].count("."), -len(f[1])), default=("", []))[1]
