import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apportion.core.resources import Resources, as_text, fits, over_limit
from apportion.core.room import Room

sizes = st.dictionaries(st.sampled_from("abc"), st.integers(1, 2**70)).map(Resources)


@settings(derandomize=True, database=None)
@given(sizes, sizes)
def test_arithmetic_is_exact_and_equal_values_hash_alike(first, second):
    assert (first + second) - second == first
    assert hash(first + second) == hash(second + first)
    assert fits(first, first + second)
    assert pickle.loads(pickle.dumps(first)) == first


@pytest.mark.parametrize("change", [lambda r: r.update(a=2), lambda r: r.pop("a"), lambda r: r.__setitem__("a", 2)])
def test_resources_cannot_be_changed(change):
    with pytest.raises(TypeError, match="immutable"):
        change(Resources(a=1))


def test_a_missing_type_is_none_on_a_node_and_no_limit_in_a_quota():
    assert not fits({"a": 1}, {"b": 9})
    assert over_limit({"a": 1}, {"b": 0}, {"b": 5}) is None
    assert over_limit({"a": 1, "b": 1}, {"b": 5}, {"b": 5}) == "b"


@pytest.mark.parametrize(
    ("number", "text"),
    [(0, "0"), (0.5, "0.5"), (2000, "2000"), (512 << 30, "512Gi"), (1536 << 20, "1536Mi"), (500 * 10**9, "500G")],
)
def test_numbers_read_as_people_write_them(number, text):
    assert as_text(number) == text


def test_a_unit_that_is_held_stays_held_while_the_node_does_not_list_it():
    room, one = Room(Resources(gpu=2000), {"gpu": ("x", "y")}), Resources(gpu=1000)
    assert room.take(one) == {"gpu": ("x",)}
    room.resize(one, {"gpu": ("y",)})
    room.resize(Resources(gpu=2000), {"gpu": ("x", "y")})
    assert room.take(one) == {"gpu": ("y",)}
    assert not room.fits(Resources(gpu=1))
