"""Chosen layers of an ONNX file in 8 bits."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdcache.errors import import_extra
from kdcache.models.onnx_files import Named, as_arrays, quietly

_WEIGHTED = ("Conv", "Gemm", "MatMul", "Gather")
# These run in 8 bits between two layers that do, which saves converting back and forth.
_BETWEEN = ("Relu", "Clip", "MaxPool", "Add", "GlobalAveragePool", "Concat")


class Quantizer:
    """A convolutional network gets fixed ranges from the inputs that it is calibrated on.

    A transformer's activations have outliers that move, so their ranges are found at run time.
    """

    def __init__(self, path: Path) -> None:
        self._library = import_extra("onnxruntime.quantization", "onnx")
        self._float = path.with_suffix(".float.onnx")
        self._float.write_bytes(path.read_bytes())
        graph = import_extra("onnx", "onnx").load(path).graph
        self._nodes = [
            (node.name, node.op_type, [*node.input], [*node.output]) for node in graph.node
        ]
        sizes = {x.name: math.prod(x.dims) for x in graph.initializer if len(x.dims) > 1}
        self._is_dynamic = any(kind == "Softmax" for _, kind, _, _ in self._nodes)
        kinds = _WEIGHTED[1:] if self._is_dynamic else _WEIGHTED[:3]
        # The number of weights in each layer that could be quantised.
        self.layers = {
            name: size
            for name, kind, inputs, _ in self._nodes
            if kind in kinds and (size := sum(sizes.get(x, 0) for x in inputs[:2]))
        }

    def write(self, layers: Sequence[str], calibration: Sequence[Named], path: Path) -> None:
        library, left = self._library, iter(calibration)
        # Full 8-bit weights overflow on x86 processors without VNNI.
        shared = {"per_channel": True, "reduce_range": True, "weight_type": library.QuantType.QInt8}

        class Reader:
            def get_next(self) -> dict[str, Any] | None:
                return as_arrays(next(left, {})) or None

        with quietly():
            if self._is_dynamic:
                others = [name for name, *_ in self._nodes if name not in layers]
                others += [f"{name}_MatMul" for name in others]  # as it renames a Gemm
                library.quantize_dynamic(
                    self._float, path, list(_WEIGHTED[1:]), nodes_to_exclude=others, **shared
                )
            else:
                library.quantize_static(
                    self._float,
                    path,
                    Reader(),
                    nodes_to_quantize=self._with_those_between(layers),
                    activation_type=library.QuantType.QUInt8,
                    **shared,
                )

    def _with_those_between(self, layers: Sequence[str]) -> list[str]:
        chosen, narrow = [], set[str]()
        for name, kind, inputs, outputs in self._nodes:
            fed = inputs if kind in ("Add", "Concat") else inputs[:1]
            if name in layers or (kind in _BETWEEN and narrow.issuperset(fed)):
                chosen.append(name)
                narrow.update(outputs)
        return chosen
