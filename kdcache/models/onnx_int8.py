"""Chosen layers of an ONNX file in 8 bits."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdcache.errors import import_extra
from kdcache.models.int8_simulation import scale_and_zero, weight_scales
from kdcache.models.onnx_files import Named, as_arrays, quietly

_WEIGHTED = ("Conv", "Gemm", "MatMul", "Gather")
_FOLDED = ("Relu", "Clip")
# These run in 8 bits between two layers that do, which saves converting back and forth.
_BETWEEN = (*_FOLDED, "MaxPool", "Add", "GlobalAveragePool", "Concat")
_STORED_LEVELS = 127


class Quantizer:
    """A layer computes in int8, or only stores its weights so, or stays in float.

    A convolutional network gets fixed ranges from the inputs that it is calibrated on. A
    transformer's activations have outliers that move, so their ranges are found at run time.
    """

    def __init__(self, path: Path) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._library = import_extra("onnxruntime.quantization", "onnx")
        self._float = path.with_suffix(".float.onnx")
        graph = (model := self._onnx.load(path)).graph
        graph.ClearField("value_info")  # the library transposes weights, and leaves these stale
        self._onnx.save(model, self._float)
        self._nodes = list(graph.node)
        sizes = {
            x.name: math.prod(x.dims)
            for x in graph.initializer
            if len(x.dims) > 1 and x.data_type == x.FLOAT
        }
        self._is_dynamic = any(node.op_type == "Softmax" for node in self._nodes)
        weighted = [x for x in self._nodes if x.op_type in _WEIGHTED and _weights_of(x) in sizes]
        self.layers = {node.name: sizes[_weights_of(node)] for node in weighted}  # their sizes
        unable = "Conv" if self._is_dynamic else "Gather"
        self.computable = [node.name for node in weighted if node.op_type != unable]

    def write(
        self,
        path: Path,
        computing: Collection[str],
        stored: Collection[str],
        calibration: Sequence[Named],
        ranges: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`ranges` are those that layers were trained with, as an Int8Simulation has them."""
        if computing:
            with quietly():
                self._compute_in_int8(path, computing, calibration, ranges or {})
        model = self._onnx.load(path if computing else self._float)
        weights = {_weights_of(x): x for x in self._nodes if x.name in stored}
        for tensor in [x for x in model.graph.initializer if x.name in weights]:
            if tensor.data_type == tensor.FLOAT:
                self._store_in_int8(model.graph, tensor, weights[tensor.name])
        self._onnx.save(model, path)

    def _compute_in_int8(
        self,
        path: Path,
        layers: Collection[str],
        calibration: Sequence[Named],
        ranges: Mapping[str, Tensor],
    ) -> None:
        library, left = self._library, iter(calibration)
        shared = {"per_channel": True, "reduce_range": True, "weight_type": library.QuantType.QInt8}

        class Reader:
            def get_next(self) -> dict[str, Any] | None:
                return as_arrays(next(left, {})) or None

        if self._is_dynamic:
            others = [node.name for node in self._nodes if node.name not in layers]
            others += [f"{name}_MatMul" for name in others]  # as it renames a Gemm
            kinds = list(_WEIGHTED[1:])
            library.quantize_dynamic(self._float, path, kinds, nodes_to_exclude=others, **shared)
        else:
            library.quantize_static(
                self._float,
                path,
                Reader(),
                nodes_to_quantize=self._with_those_between(layers),
                activation_type=library.QuantType.QUInt8,
                extra_options={
                    "TensorQuantOverrides": self._overrides(
                        {x: ranges[x] for x in layers if x in ranges}
                    )
                },
                **shared,
            )

    def _with_those_between(self, layers: Collection[str]) -> list[str]:
        chosen, narrow = [], set[str]()
        for node in self._nodes:
            fed = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
            if node.name in layers or (node.op_type in _BETWEEN and narrow.issuperset(fed)):
                chosen.append(node.name)
                narrow.update(node.output)
        return chosen

    def _overrides(self, ranges: Mapping[str, Tensor]) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, Tensor] = {}
        for node in (node for node in self._nodes if node.name in ranges):
            taken, given = ranges[node.name]
            found[node.input[0]] = found.get(node.input[0], taken)
            users = [x for x in self._nodes if node.output[0] in x.input]
            if len(users) == 1 and users[0].op_type in _FOLDED:
                if given[0] >= 0:  # otherwise it was measured before the activation
                    found[users[0].output[0]] = given
            elif node.op_type != "MatMul" and all(x.op_type != "BatchNormalization" for x in users):
                found[node.output[0]] = given
        pairs = {name: scale_and_zero(*x) for name, x in found.items() if not x.isnan().any()}
        return {
            name: [{"scale": scale.numpy(), "zero_point": zero.numpy().astype(np.uint8)}]
            for name, (scale, zero) in pairs.items()
        }

    def _store_in_int8(self, graph: Any, tensor: Any, layer: Any) -> None:
        """By operations that a runtime does once, as it loads the file."""
        onnx, name = self._onnx, tensor.name
        weights = torch.tensor(onnx.numpy_helper.to_array(tensor))
        is_transposed = any(x.name == "transB" and x.i for x in layer.attribute)
        axis = -1 if layer.op_type in ("MatMul", "Gemm") and not is_transposed else 0
        scales = weight_scales(weights.movedim(axis, 0), _STORED_LEVELS)
        scales = scales.view(-1, *[1] * (weights.dim() - 1)).movedim(0, axis)
        levels = (weights / scales).round().to(torch.int8)
        graph.initializer.remove(tensor)
        for part, values in (("levels", levels), ("scales", scales)):
            graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), f"{name} {part}"))
        for node in (
            onnx.helper.make_node("Mul", [f"{name} wide", f"{name} scales"], [name]),
            onnx.helper.make_node("Cast", [f"{name} levels"], [f"{name} wide"], to=tensor.FLOAT),
        ):
            graph.node.insert(0, node)


def _weights_of(node: Any) -> str:
    return str(node.input[0 if node.op_type == "Gather" else 1])
