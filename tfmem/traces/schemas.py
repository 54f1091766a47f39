"""The fields that tfmem reads of the profiler's and XLA's protocol buffers.

TensorFlow's own generated classes cannot be imported without importing TensorFlow. A field is
(name, number, type); "*" before the type repeats it. A map is a repeated key and value.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "XSpace": [("planes", 1, "*XPlane"), ("hostnames", 4, "*bytes")],
    "XPlane": [
        ("name", 2, "bytes"),
        ("lines", 3, "*XLine"),
        ("event_metadata", 4, "*Entry"),
        ("stat_metadata", 5, "*Entry"),
    ],
    "Entry": [("key", 1, "int64"), ("value", 2, "Metadata")],
    "Metadata": [("name", 2, "bytes"), ("stats", 5, "*XStat")],
    "XLine": [("timestamp_ns", 3, "int64"), ("events", 4, "*XEvent")],
    "XEvent": [
        ("metadata_id", 1, "int64"),
        ("offset_ps", 2, "int64"),
        ("duration_ps", 3, "int64"),
        ("stats", 4, "*XStat"),
    ],
    "XStat": [
        ("metadata_id", 1, "int64"),
        ("double_value", 2, "double"),
        ("uint64_value", 3, "uint64"),
        ("int64_value", 4, "int64"),
        ("str_value", 5, "bytes"),
        ("bytes_value", 6, "bytes"),
        ("ref_value", 7, "uint64"),
    ],
    "HloProto": [("hlo_module", 1, "Module"), ("buffer_assignment", 3, "Assignment")],
    "Module": [("computations", 3, "*Computation"), ("stack_frame_index", 17, "Frames")],
    "Frames": [
        ("file_names", 1, "*string"),
        ("function_names", 2, "*string"),
        ("file_locations", 3, "*Line"),
        ("stack_frames", 4, "*Frame"),
    ],
    "Line": [("file_name_id", 1, "int32"), ("function_name_id", 2, "int32"), ("line", 3, "int32")],
    "Frame": [("file_location_id", 1, "int32"), ("parent_frame_id", 2, "int32")],
    "Computation": [
        ("instructions", 2, "*Instruction"),
        ("id", 5, "int64"),
        ("root_id", 6, "int64"),
    ],
    "Instruction": [
        ("name", 1, "string"),
        ("opcode", 2, "string"),
        ("shape", 3, "Shape"),
        ("metadata", 7, "OpMetadata"),
        ("custom_call_target", 28, "string"),
        ("id", 35, "int64"),
        ("operand_ids", 36, "*int64"),
        ("called_computation_ids", 38, "*int64"),
    ],
    "OpMetadata": [("op_name", 2, "string"), ("stack_frame_id", 15, "int32")],
    "Shape": [
        ("element_type", 2, "int32"),
        ("dimensions", 3, "*int64"),
        ("tuple_shapes", 4, "*Shape"),
    ],
    "Assignment": [
        ("logical_buffers", 1, "*LogicalBuffer"),
        ("buffer_allocations", 3, "*Allocation"),
        ("heap_simulator_traces", 4, "*HeapTrace"),
    ],
    "LogicalBuffer": [("id", 1, "int64"), ("size", 2, "int64"), ("defined_at", 3, "Location")],
    "Location": [("shape_index", 3, "*int64"), ("instruction_id", 4, "int64")],
    "Allocation": [
        ("index", 1, "int64"),
        ("size", 2, "int64"),
        ("is_entry_computation_parameter", 5, "bool"),
        ("maybe_live_out", 7, "bool"),
        ("assigned", 9, "*Assigned"),
        ("is_constant", 12, "bool"),
    ],
    "Assigned": [("logical_buffer_id", 1, "int64")],
    "HeapTrace": [("events", 1, "*HeapEvent"), ("buffer_allocation_index", 3, "int64")],
    "HeapEvent": [
        ("kind", 1, "int32"),
        ("buffer_id", 2, "int64"),
        ("share_with_canonical_id", 5, "int64"),
    ],
}


def _build_pool() -> descriptor_pool.DescriptorPool:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tfmem.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if message_name == "XStat":
            message.oneof_decl.add(name="value")
        for name, number, kind in fields:
            field = message.field.add(name=name, number=number)
            field.label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, kind
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
            if message_name == "XStat" and name.endswith("_value"):
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()
XSpace: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("XSpace"))
HloProto: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("HloProto"))
