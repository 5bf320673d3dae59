"""Pickles byte for byte as torch's C++ pickler writes a dump without stacks."""

import pickle
import struct


class Pickler:
    """Unlike Python's, it memoizes only strings, by value, and marks even an empty list."""

    def __init__(self) -> None:
        self.data = bytearray(pickle.PROTO + b"\x02")
        self.long_offsets: list[int] = []  # of the eight-byte numbers, which are the times
        self._slots: dict[str, int] = {}

    def finish(self, dump: dict[str, object]) -> bytes:
        self._write(dump)
        self._slot(pickle.BINPUT, pickle.LONG_BINPUT, len(self._slots))
        return bytes(self.data + pickle.STOP)

    def _write(self, value: object) -> None:
        match value:
            case str() if value in self._slots:
                self._slot(pickle.BINGET, pickle.LONG_BINGET, self._slots[value])
            case str():
                self.data += literal(value)
                self._slots[value] = len(self._slots)
                self._slot(pickle.BINPUT, pickle.LONG_BINPUT, self._slots[value])
            case None:
                self.data += pickle.NONE
            case bool():
                self.data += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                self._int(value)
            case float():
                self.data += pickle.BINFLOAT + struct.pack(">d", value)
            case tuple((first, second)):
                self._write(first)
                self._write(second)
                self.data += pickle.TUPLE2
            case list():
                self.data += pickle.EMPTY_LIST + pickle.MARK
                for item in value:
                    self._write(item)
                self.data += pickle.APPENDS
            case dict():
                self.data += pickle.EMPTY_DICT + pickle.MARK
                for key, item in value.items():
                    self._write(key)
                    self._write(item)
                self.data += pickle.SETITEMS
            case _:
                raise TypeError(f"a dump holds no {type(value).__name__}")

    def _int(self, value: int) -> None:
        if 0 <= value < 1 << 8:
            self.data += pickle.BININT1 + struct.pack("<B", value)
        elif 0 <= value < 1 << 16:
            self.data += pickle.BININT2 + struct.pack("<H", value)
        elif -(1 << 31) <= value < 1 << 31:
            self.data += pickle.BININT + struct.pack("<i", value)
        else:
            self.long_offsets.append(len(self.data) + 2)
            self.data += pickle.LONG1 + struct.pack("<Bq", 8, value)

    def _slot(self, short: bytes, long: bytes, slot: int) -> None:
        self.data += short + bytes([slot]) if slot < 256 else long + struct.pack("<I", slot)


def literal(text: str) -> bytes:
    """A string's first appearance."""
    data = text.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def torch_pickle(dump: dict[str, object]) -> bytes:
    return Pickler().finish(dump)
