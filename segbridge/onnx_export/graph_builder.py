"""Construction of an ONNX graph from Python expressions, with loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

Operand = Any
"""A `Value`, or a number, list or array that becomes a constant."""

_COMPARISONS = ("Less", "LessOrEqual", "Greater")


def _define_operator(op_type: str, *, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply_operator(value: Value, other: Operand) -> Value:
        operands = (value, value.graph.convert_like(other, value))
        result = value.graph.add_node(op_type, *(reversed(operands) if is_reflected else operands))
        if op_type not in _COMPARISONS:
            result.dtype = value.dtype or operands[1].dtype
        return result

    return apply_operator


class Value:
    """A tensor or sequence in a graph. In arithmetic, a Python number takes the other operand's element type."""

    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.graph = graph
        self.name = name
        self.dtype: type[np.generic] | None = None
        """The element type, if it follows from constants and casts."""

    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__ = _define_operator("Sub")
    __rsub__ = _define_operator("Sub", is_reflected=True)
    __truediv__ = _define_operator("Div")
    __matmul__ = _define_operator("MatMul")
    __lt__ = _define_operator("Less")
    __le__ = _define_operator("LessOrEqual")
    __gt__ = _define_operator("Greater")
    __and__ = _define_operator("And")
    maximum = _define_operator("Max")
    minimum = _define_operator("Min")

    def __getitem__(self, indices: Operand) -> Value:
        return self.gather(indices, axis=0)

    def __iter__(self) -> None:
        raise TypeError("a graph value has no static length, so it cannot be iterated")

    def apply(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a node that has this value as its first input."""
        return self.graph.add_node(op_type, self, *operands, **attributes)

    def cast(self, dtype: type[np.generic]) -> Value:
        """Convert the element type. Conversion to an integer truncates."""
        result = self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        result.dtype = dtype
        return result

    def gather(self, indices: Operand, *, axis: int) -> Value:
        """Select `indices` along `axis`, as `numpy.take` does."""
        return self.apply("Gather", indices, axis=axis)

    def slice(self, start: Operand, stop: Operand, *, axis: int) -> Value:
        """Select the range from `start` to `stop` along `axis`."""
        return self.apply("Slice", self.graph.stack([start]), self.graph.stack([stop]), [axis])

    def reshape(self, *shape: Operand) -> Value:
        """Reshape to scalar sizes, of which one may be -1."""
        return self.apply("Reshape", self.graph.stack(shape))

    def pad(self, before: Operand, after: Operand, *, axis: int) -> Value:
        """Add zeros at both ends of `axis`. A negative count crops."""
        return self.apply("Pad", self.graph.stack([before, after]), None, [axis])

    def count_true(self) -> Value:
        """Return the number of true elements, as an int64 scalar."""
        return self.cast(np.int64).apply("ReduceSum", keepdims=0)

    def select(self, if_true: Operand, if_false: Value) -> Value:
        """Select elementwise by this boolean value, as `numpy.where` does."""
        return self.apply("Where", self.graph.convert_like(if_true, if_false), if_false)

    @property
    def shape(self) -> Value:
        """The int64 vector of sizes."""
        return self.apply("Shape")


class GraphBuilder:
    """Collects the nodes of one graph and of its nested graphs. Names are sequence numbers, so they carry no text."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._name_numbers = count()

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a node with one output. None omits an optional input."""
        return self.add_multi_output_node(op_type, operands, 1, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, operands: Sequence[Operand], output_count: int, **attributes: Any
    ) -> list[Value]:
        """Add a node and return its outputs."""
        input_names = ["" if operand is None else self.convert(operand).name for operand in operands]
        outputs = [self._create_value() for _ in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, [output.name for output in outputs], **attributes))
        return outputs

    def convert(self, operand: Operand) -> Value:
        """Return `operand` as a value. Python integers become int64, and floats become float64."""
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        constant = self.add_node("Constant", value=numpy_helper.from_array(array))
        constant.dtype = array.dtype.type
        return constant

    def convert_like(self, operand: Operand, reference: Value) -> Value:
        """Return `operand` as a value. A constant gets the element type of `reference`."""
        if isinstance(operand, Value):
            return operand
        if reference.dtype:  # ONNX Runtime logs a warning for each CastLike whose reference is a constant.
            return self.convert(np.asarray(operand, reference.dtype))
        return self.add_node("CastLike", operand, reference)

    def stack(self, operands: Sequence[Operand]) -> Value:
        """Stack values of one shape and element type along a new first axis."""
        return self.add_node("Concat", *(self.add_node("Unsqueeze", operand, [0]) for operand in operands), axis=0)

    def require(self, condition: Value, value: Value, message: str) -> Value:
        """Return `value`, and make the run fail with `message` in its error unless the scalar `condition` is true.

        ONNX has no assertion, so a node named `message` then reads out of bounds.
        """
        index = condition.apply("Not").cast(np.int64)
        return self.add_node("Gather", value.apply("Unsqueeze", [0]), index, name=message)

    def add_loop(
        self, iteration_count: Value, initial_state: Sequence[Value], run_iteration: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Add a loop, and return its final state.

        Args:
            iteration_count: An int64 scalar.
            initial_state: The values that each iteration passes to the next.
            run_iteration: Takes the index and the state, and returns the new state. Any further values that it
                returns are stacked along a new first axis, and follow the final state in the result.
        """
        index, condition, *state = (self._create_value() for _ in range(len(initial_state) + 2))
        body = self._build_subgraph(lambda: [condition, *run_iteration(index, *state)])
        body.input.append(helper.make_tensor_value_info(index.name, TensorProto.INT64, []))
        body.input.append(helper.make_tensor_value_info(condition.name, TensorProto.BOOL, []))
        body.input.extend(ValueInfoProto(name=value.name) for value in state)
        return self.add_multi_output_node(
            "Loop", [iteration_count, True, *initial_state], len(body.output) - 1, body=body
        )

    def add_branch(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Add a branch on a boolean scalar. Only the selected function's nodes run."""
        return self.add_node(
            "If",
            condition,
            then_branch=self._build_subgraph(lambda: [if_true()]),
            else_branch=self._build_subgraph(lambda: [if_false()]),
        )

    def inline_graph(self, graph: GraphProto, argument: Value) -> Value:
        """Add the nodes of a graph with one input and one output, whose names must not be in use."""
        self._initializers.extend(graph.initializer)
        self._nodes.append(helper.make_node("Identity", [argument.name], [graph.input[0].name]))
        self._nodes.extend(graph.node)
        return Value(self, graph.output[0].name)

    def build_graph(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[tuple[ValueInfoProto, Value]]
    ) -> GraphProto:
        """Return the graph that computes each declared output from its value."""
        output_nodes = [helper.make_node("Identity", [value.name], [output.name]) for output, value in outputs]
        declarations = [output for output, _ in outputs]
        return helper.make_graph([*self._nodes, *output_nodes], name, inputs, declarations, self._initializers)

    def _build_subgraph(self, compute_outputs: Callable[[], Sequence[Value]]) -> GraphProto:
        outer_nodes, self._nodes = self._nodes, []
        # A subgraph must produce its outputs itself, even those that are values of an outer graph.
        outputs = [ValueInfoProto(name=value.apply("Identity").name) for value in compute_outputs()]
        nodes, self._nodes = self._nodes, outer_nodes
        return helper.make_graph(nodes, self._create_value().name, [], outputs)

    def _create_value(self) -> Value:
        return Value(self, f"v{next(self._name_numbers)}")
