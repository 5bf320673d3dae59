"""The protocol's generated code, and conversion to the model."""
