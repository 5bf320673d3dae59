"""PyTorch's Flight Recorder formats, read and written without torch."""
