"""Writes a version as an ONNX graph, by tracing the functions that answer queries."""

import logging
import warnings
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.models import answers
from bellwire_server.models.layout import Layout, Part
from bellwire_server.models.memory import Memory
from bellwire_server.settings.spec import RunSpec

# This is the oldest operator set that torch writes, and so the one that most engines read.
OPSET = 18


class Graph(nn.Module):
    """Takes a tensor for each array of an observation and of a mask, and gives the answers by name."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self._spec = spec
        self.model = spec.build_model(torch.device("cpu"))

    def forward(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        spec = self._spec
        model = self.model
        parts = spec.observations.parts
        dtype = torch.int64 if spec.observations.discrete else torch.float32
        columns = [
            (given.long() - torch.tensor(part.low) if part.indexed else given)
            .reshape(-1, part.space.size)
            .to(dtype)
            for part, given in zip(parts, inputs, strict=False)
        ]
        masks = inputs[len(parts) : len(parts) + len(spec.actions.indexed)]
        allowed = torch.cat(masks, 1) if masks else None
        features = model.encoder.forward(torch.cat(columns, 1))
        outputs = {}
        if model.memory:
            features, outputs["next_states"] = _after_history(
                model.memory, features, inputs[0].shape[1], inputs[-1]
            )
        for name, rows in answers.policy(model, 0, features, allowed).items():
            for part, array in spec.actions.split(name, rows):
                if name == "actions":
                    array = array.long() + torch.tensor(part.low) if part.indexed else array
                    array = array.to(_dtype(part))
                outputs[_name(name, part)] = array
        if model.critic is not None:
            evaluated = spec.evaluated_policy
            outputs |= answers.values(model, evaluated, 0, features, allowed, None)
        return outputs


def export(spec: RunSpec, weights: Array, version: int) -> bytes:
    # ONNX cannot view bytes as floats, so here a row is all floats.
    layout = Layout.of_observations(spec.observations.space, spec.settings.model, as_bytes=False)
    graph = Graph(RunSpec(layout, spec.actions, spec.in_force())).eval().requires_grad_(False)
    graph.model.flat.copy_(torch.from_numpy(weights))
    for tensor in (*graph.parameters(), *graph.buffers()):
        # The tracer would take views of one vector for aliases.
        tensor.data = tensor.data.clone()
    inputs = {
        _name("observations", part): torch.tensor(
            np.stack([part.low if part.indexed else np.zeros(part.space.shape)] * 3)
        ).to(_dtype(part))
        for part in layout.parts
    }
    for part in spec.actions.indexed:
        inputs[_name("masks", part)] = torch.ones(3, part.choices.stop - part.choices.start, dtype=torch.bool)
    dimensions = {name: {0: "rows"} for name in inputs}
    if spec.settings.state_size:
        for name in list(inputs)[: len(layout.parts)]:
            inputs[name] = torch.stack([inputs[name]] * 5, 1)
            dimensions[name] = {0: "rows", 1: "steps"}
        inputs["states"] = torch.zeros(3, spec.settings.state_size)
        dimensions["states"] = {0: "rows"}
    example = tuple(inputs.values())
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=list(inputs),
                output_names=list(graph(example)),
                dynamic_shapes=(tuple(dimensions.values()),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise not_now(f"torch cannot write this model as ONNX: {error.__cause__ or error}") from error
    assert program is not None
    for node in program.model.graph:
        # These hold stack traces, with the server's paths in them.
        node.metadata_props.clear()
        for value in node.outputs:
            # Inner values get a prefix, as one may share its name with an output such as "mean".
            value.name = value.name if value.is_graph_output() else f"_{value.name}"
    program.model.graph.metadata_props.clear()
    program.model.model_version = version
    return bytes(program.model_proto.SerializeToString())


def _after_history(memory: Memory, features: Tensor, steps: int, states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the memory over each row's history, and returns the last features and the next states.

    This uses ONNX's own GRU operator, since a traced loop would have a fixed length.
    """
    cell = memory.cell
    seen = memory.see(features)
    seen = seen.reshape(states.shape[0], steps, cell.input_size)

    def gates(tensor: Tensor) -> Tensor:
        """Puts the gates in ONNX's order."""
        reset, update, new = tensor.chunk(3)
        return torch.cat([update, reset, new])[None]

    weights = (
        gates(cell.weight_ih),
        gates(cell.weight_hh),
        torch.cat([gates(cell.bias_ih), gates(cell.bias_hh)], 1),
    )
    _, last = torch.onnx.ops.symbolic_multi_out(
        "GRU",
        (seen.transpose(0, 1), *weights, None, states[None]),
        {"hidden_size": cell.hidden_size, "linear_before_reset": 1},
        dtypes=(torch.float32,) * 2,
        shapes=((steps, 1, *states.shape), (1, *states.shape)),
        version=OPSET,
    )
    return torch.cat([seen[:, -1], last[0]], 1), last[0]


def _name(field: str, part: Part) -> str:
    return "/".join(quote(key, safe="") for key in (field, *part.path))


def _dtype(part: Part) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, part.space.dtype)).dtype
