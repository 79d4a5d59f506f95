"""Files and folders appear whole or not at all, and a cache keeps its first writer's."""

import pytest

from megatron.files import atomic_cache_file, atomic_cache_folder, atomic_file


@pytest.mark.parametrize(("writer", "kept"), [(atomic_file, b"second"), (atomic_cache_file, b"first")])
def test_only_a_cache_keeps_the_first_file(tmp_path, writer, kept):
    for content in (b"first", b"second"):
        with writer(tmp_path / "file") as file:
            file.write(content)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": kept}


@pytest.mark.parametrize("writer", [atomic_file, atomic_cache_file, atomic_cache_folder])
def test_a_failed_write_leaves_nothing(tmp_path, writer):
    with pytest.raises(KeyboardInterrupt), writer(tmp_path / "result"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_cached_folder_gains_only_the_files_that_it_lacks(tmp_path):
    folder = tmp_path / "folder"
    for content, names in (("first", "a"), ("second", "ab")):
        with atomic_cache_folder(folder) as draft:
            for name in names:
                (draft / name).write_text(content)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a": "first", "b": "second"}
    assert list(tmp_path.iterdir()) == [folder]
