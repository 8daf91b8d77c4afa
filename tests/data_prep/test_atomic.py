import errno
import os
import stat

import pytest

from data_prep.atomic import atomic_file, atomic_path

pytestmark = pytest.mark.quick


def write(target, as_folder, fail=False):
    with atomic_path(target) as draft:
        if as_folder:
            draft.mkdir()
        (draft / "inner" if as_folder else draft).write_text("new")
        assert not target.exists()
        if fail:
            raise KeyboardInterrupt


@pytest.mark.parametrize("as_folder", [False, True])
def test_it_appears_whole_or_leaves_nothing(tmp_path, as_folder):
    target = tmp_path / "target"
    with pytest.raises(KeyboardInterrupt):
        write(target, as_folder, fail=True)
    assert not list(tmp_path.iterdir())
    write(target, as_folder)
    assert list(tmp_path.iterdir()) == [target]
    assert (target / "inner" if as_folder else target).read_text() == "new"


def test_the_content_is_on_disk_before_the_name_and_folders_need_not_sync(tmp_path, monkeypatch):
    target, synced = tmp_path / "target", []
    target.write_text("old")

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        synced.append((status.st_size, target.read_text()))

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_file(target) as file:
        file.write(b"newer")
    assert (synced, target.read_text()) == ([(5, "old")], "newer")
