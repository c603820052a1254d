"""No command replaces or deletes a file that it did not write, or that has changed since."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jboxseg.errors import UserError
from jboxseg.io.files import JsonLinesWriter, get_cache_directory, remove_file, write_text
from jboxseg.io.guard import guard_outputs
from jboxseg.io.manifest import MANIFEST_NAME

NAMES = ("a.txt", "nested/b.txt", "caf\udce9.txt")


def write_outputs(directory, text="first", command="label", names=NAMES, **options):
    with guard_outputs(directory, command, names, **options), ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: write_text(directory / name, text), names))


def read_outputs(directory, names=NAMES):
    return [(directory / name).read_text() for name in names]


def test_unchanged_outputs_are_replaced_after_a_copy(tmp_path):
    names = [f"{index % 7}/{index}.txt" for index in range(200)]
    write_outputs(tmp_path / "original", names=names)
    shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copyfile)
    write_outputs(tmp_path / "copy", "second", names=names)
    assert set(read_outputs(tmp_path / "copy", names)) == {"second"}


def test_foreign_and_changed_files_are_named_before_anything_is_written(tmp_path):
    write_outputs(tmp_path, names=NAMES[1:])
    (tmp_path / "a.txt").write_text("foreign")
    (tmp_path / "nested/b.txt").write_text("fixed")
    with pytest.raises(UserError, match=r"(?s)a\.txt \(not written.*b\.txt \(changed.*--overwrite"):
        write_outputs(tmp_path, "second")
    assert read_outputs(tmp_path) == ["foreign", "fixed", "first"]
    write_outputs(tmp_path, "second", overwrite=True)
    write_outputs(tmp_path, "third")
    assert set(read_outputs(tmp_path)) == {"third"}


def test_outputs_of_another_command_or_input_are_kept(tmp_path):
    write_outputs(tmp_path, names={"a.txt": "image 1"})
    with pytest.raises(UserError, match="written by jboxseg label"):
        write_outputs(tmp_path, command="predict", names={"a.txt": "image 1"})
    with pytest.raises(UserError, match="another input"):
        write_outputs(tmp_path, names={"a.txt": "image 2"})


@pytest.mark.parametrize("input_name", ["nested/b.txt", "nested", "link"])
def test_overwrite_never_replaces_an_input(tmp_path, input_name):
    write_outputs(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "nested/b.txt")
    with pytest.raises(UserError, match=r"b\.txt \(an input"):
        write_outputs(tmp_path, "second", overwrite=True, inputs=[tmp_path / input_name])
    assert set(read_outputs(tmp_path)) == {"first"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_edited_during_the_command_is_kept_and_the_others_are_written(tmp_path, overwrite):
    write_outputs(tmp_path)
    with pytest.raises(UserError, match=r"(?s)a\.txt.*b\.txt"), guard_outputs(tmp_path, "label", NAMES, overwrite):
        for name in NAMES[:2]:
            (tmp_path / name).write_text("edited")
        write_text(tmp_path / NAMES[0], "second")
        remove_file(tmp_path / NAMES[1])
        write_text(tmp_path / NAMES[2], "second")
    assert read_outputs(tmp_path) == ["edited", "edited", "second"]


def test_a_crash_before_the_rename_or_inside_the_manifest_does_not_block_a_rerun(tmp_path, monkeypatch):
    def interrupt_rename(*arguments):
        raise KeyboardInterrupt

    write_outputs(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_rename)
        write_outputs(tmp_path, "second")
    with (tmp_path / MANIFEST_NAME).open("a") as manifest:
        manifest.write('{"name": "a.t')
    for text in ("third", "fourth"):
        write_outputs(tmp_path, text)
    assert set(read_outputs(tmp_path)) == {"fourth"}


def test_a_log_is_unchanged_after_appends_and_a_truncated_row_but_not_after_an_edit(tmp_path):
    path = tmp_path / "log.jsonl"
    with guard_outputs(tmp_path, "train", [path.name]):
        JsonLinesWriter(path, [{"step": 1}]).append_row({"step": 2})
    rows = path.read_text()
    path.write_text(rows + '{"st')
    with guard_outputs(tmp_path, "train", [path.name]):
        path.write_text(rows + "a note")
    with pytest.raises(UserError, match="changed"):
        write_outputs(tmp_path, command="train", names=[path.name])


def test_a_guard_does_not_extend_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JBOXSEG_CACHE", str(tmp_path / "cache"))
    write_text(get_cache_directory() / "entry", "first")
    with guard_outputs(tmp_path, "export", ["model.onnx"]):
        write_text(get_cache_directory() / "entry", "second")
    assert (tmp_path / "cache/entry").read_text() == "second"
