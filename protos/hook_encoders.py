"""Prints the hook's pb.py: an encoder for each field of ingest.proto. Run by `make protos`."""

from google.protobuf.descriptor import FieldDescriptor as Field

from fr_agent.wire.v1.ingest_pb2 import DESCRIPTOR

ENCODERS = {
    Field.TYPE_STRING: "text",
    Field.TYPE_BYTES: "nested",
    Field.TYPE_MESSAGE: "nested",
    Field.TYPE_DOUBLE: "double",
    Field.TYPE_SINT32: "signed",
    Field.TYPE_SINT64: "signed",
    Field.TYPE_FIXED64: "fixed",
    **dict.fromkeys((Field.TYPE_BOOL, Field.TYPE_ENUM, Field.TYPE_INT64), "number"),
    **dict.fromkeys((Field.TYPE_UINT32, Field.TYPE_UINT64), "number"),
}

print('"""Generated from ingest.proto by `make protos`. Do not edit."""\n')
print("from fr_agent.hook.transport import proto\n")
for enum in DESCRIPTOR.enum_types_by_name.values():
    for value in enum.values:
        print(f"{value.name} = {value.number}")
for message in DESCRIPTOR.message_types_by_name.values():
    print(f"\n\nclass {message.name}:")
    for field in message.fields:
        encoder = ENCODERS[field.type]
        if encoder == "number" and field.label == Field.LABEL_REPEATED:
            encoder = "numbers"
        print(f"    {field.name} = proto.{encoder}({field.number})")
