import os

import pytest

import splice
from splice import errors


def test_a_file_is_replaced_only_when_the_block_ends_well(tmp_path):
    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with pytest.raises(KeyError), splice.atomic_write(path) as file:
        file.write(b"half")
        raise KeyError
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["kept"])
    with splice.atomic_write(str(path)) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"new", ["kept"])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions.")
def test_a_private_file_is_private_from_its_first_byte(tmp_path):
    with splice.atomic_write(tmp_path / "secret", mode=0o600, durable=False) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(errors.InvalidArgument, match="nowhere"), splice.atomic_write(tmp_path / "nowhere" / "file"):
        pass
