"""From a plain policy to the bytes of an ONNX file. It needs the ``onnx`` extra."""

from typing import Any

import numpy as np
import onnx
import torch as th

from sb3_pcmlp.core import checks
from sb3_pcmlp.export.guards import Guarded
from sb3_pcmlp.export.modules import PlainPolicy, PlainPolicyWithHistory

_OLDEST_OPSET_OF_TORCH = 18


def serialized(module: PlainPolicy | Guarded, float32: bool, opset: int | None) -> bytes:
    """:param float32: Whether float64 observations become float32 inputs"""
    if opset is not None:
        opset = checks.integer("opset", opset, low=9, high=onnx.defs.onnx_opset_version())
    codec = module.codec.obs
    # The exporter would take a batch of one for a constant.
    example = {key: th.as_tensor(np.zeros((2, *f.shape), f.space.dtype)) for key, f in codec.fields.items()}
    example = {key: array.float() if float32 and array.dtype == th.float64 else array for key, array in example.items()}
    memory = {}
    if isinstance(module, PlainPolicyWithHistory | Guarded):
        memory["state"] = th.zeros(2, module.state_size, dtype=module.state_dtype)
    outputs = ["action", *(f"next_{name}" for name in memory), *["ok"] * isinstance(module, Guarded)]
    policy: Any = module.policy if isinstance(module, Guarded) else module
    if policy.takes_masks:
        memory["action_masks"] = th.ones(2, module.codec.action.size)
    taken = "", *outputs, *memory
    inputs = [f"obs.{key}" if key in taken else str(key) for key in example] if codec.is_dict else ["obs"]
    batch = th.export.Dim("batch")
    program = th.onnx.export(
        module,
        kwargs={"obs": codec.join(example)} | memory,
        output_names=outputs,
        dynamic_shapes={"obs": codec.join({key: {0: batch} for key in example})}
        | {name: {0: batch} for name in memory},
        opset_version=opset and max(opset, _OLDEST_OPSET_OF_TORCH),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    _name_inputs(program.model.graph, [*inputs, *memory])
    # The exporter notes the lines of source behind each node, with their local paths.
    graph: Any = program.model.graph
    for part in [graph, *graph.all_nodes(), *graph.inputs, *(value for node in graph for value in node.outputs)]:
        part.metadata_props.clear()
    proto = program.model_proto if opset is None else _in_opset(program.model_proto, opset)
    if policy.takes_masks and policy.classifier is not None:
        # An input with an initial value is optional.
        zeros = np.zeros((1, module.codec.action.size), np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(zeros, "action_masks"))
        proto.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "masks"
        # The shapes that were worked out take it for as long as the batch.
        del proto.graph.value_info[:]
    return proto.SerializeToString()


def _name_inputs(graph: Any, names: list[str]) -> None:
    """The exporter's own ``input_names`` writes a broken file if a key is also the name of a value, as "linear" is."""
    for value in [*graph.initializers.values(), *(output for node in graph for output in node.outputs)]:
        if value.name in names:
            value.name += ".inner"
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def _in_opset(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Where the exporter cannot convert a graph, it only logs that, and writes another opset."""
    for node in proto.graph.node:
        # Its one attribute concerns empty batches, and would rule out opsets below 14.
        if node.op_type == "Reshape":
            node.ClearField("attribute")
    try:
        proto = onnx.version_converter.convert_version(proto, opset)
        onnx.checker.check_model(proto, full_check=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(
            f"This policy cannot be written in opset {opset}. Give a higher `opset`, or leave it out. {error}"
        ) from error
    # A runtime that needs an old opset also refuses a newer version of the file format.
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    return proto
