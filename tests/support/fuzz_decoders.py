"""Fuzzes the tensor and space decoders. Install atheris, then:

    python tests/support/fuzz_decoders.py -runs=1000000

Whatever it finds belongs in test_codec.py.
"""

import sys

import atheris

with atheris.instrument_imports(include=["bellwire"], exclude=["bellwire.v1"]):
    from bellwire import Error, spaces, tensors

from google.protobuf.message import DecodeError

from bellwire.v1.space_pb2 import Space
from bellwire.v1.tensor_pb2 import Tensor


def decode(data):
    """Anything but a value or the product's own error is a fault."""
    try:
        if data[:1] < b"\x80":
            tensors.read(Tensor.FromString(data[1:]), "field")
        else:
            space = spaces.from_message(Space.FromString(data[1:]))
            assert spaces.from_message(spaces.to_message(space)) == space
    except (DecodeError, Error):
        pass


if __name__ == "__main__":
    atheris.Setup(sys.argv, decode)
    atheris.Fuzz()
