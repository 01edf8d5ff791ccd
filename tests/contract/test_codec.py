import struct

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bellwire import spaces, tensors
from bellwire.v1.tensor_pb2 import DTYPE_BOOL, DTYPE_FLOAT32, Tensor
from helpers import invalid

DTYPES = st.sampled_from(list(tensors.CODES)).flatmap(lambda d: st.sampled_from([d, d.newbyteorder()]))


@given(arrays.arrays(DTYPES, arrays.array_shapes(max_dims=4)), st.booleans())
def test_any_array_comes_back_whatever_its_order_in_memory(array, transposed):
    array = array.T if transposed else array
    tensor = Tensor()
    tensors.write(tensor, array, "x")
    np.testing.assert_array_equal(tensors.read(tensor, "x"), array)


def test_bytes_are_little_endian_and_row_major():
    tensor = Tensor()
    tensors.write(tensor, np.array([[1, 3], [2, 4]], ">f4").T, "x")
    assert tensor.data == struct.pack("<4f", 1, 2, 3, 4)


def test_any_byte_but_zero_is_true():
    assert tensors.read(Tensor(dtype=DTYPE_BOOL, data=b"\0\1\xff"), "x").tobytes() == b"\0\1\1"


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (Tensor(data=bytes(4)), "no known dtype"),
        (Tensor(dtype=DTYPE_FLOAT32, data=bytes(5)), "5 bytes"),
        (Tensor(dtype=DTYPE_FLOAT32, data=bytes(4), values=[1]), "both data and values"),
        (Tensor(shape=[2, 2], values=[1, 2, 3]), "3 elements"),
        (Tensor(shape=[-1, -1], values=[1]), "shape"),
        (Tensor(shape=[1] * 99, values=[1]), "99 dimensions"),
    ],
)
def test_a_malformed_tensor_is_refused_by_cause(tensor, cause):
    with invalid(cause):
        tensors.read(tensor, "x")


@pytest.mark.parametrize("value", ["text", [1, None], [[1, 2], [3]], 1j, {"a": 1}])
def test_what_is_not_an_array_of_numbers_is_refused(value):
    with invalid("observations"):
        tensors.write(Tensor(), value, "observations")


def test_gymnasium_spaces_cross_the_wire_unchanged():
    box = gym.spaces.Box(np.float32([[-1, -np.inf]]), np.float32([[2, 2]]))
    back = spaces.from_message(spaces.to_message(spaces.convert(box)))
    assert (back.low.tolist(), back.high.tolist(), back.dtype) == ([[-1, -np.inf]], [[2, 2]], np.float32)
    discrete = spaces.convert(gym.spaces.Discrete(3, start=-1))
    assert spaces.from_message(spaces.to_message(discrete)) == spaces.Discrete(3, -1)
