import pytest

from arcring.cli import main
from tests.checkpoint.states import save_steps


def test_an_export_replaces_an_earlier_one_but_not_its_own_input(tmp_path, capsys):
    save_steps(tmp_path / "run", [0])
    export, link, linked_files = tmp_path / "export", tmp_path / "link", tmp_path / "snapshot"
    for _ in range(2):
        main(["export", str(tmp_path / "run"), str(export)])
    link.symlink_to(export)
    linked_files.mkdir()
    for file in export.iterdir():
        (linked_files / file.name).symlink_to(file)
    before = export.stat().st_ino
    for source, out in ((export, export), (export, link), (link, export), (linked_files, export)):
        with pytest.raises(SystemExit, match="2"):
            main(["export", str(source), str(out)])
        assert "would overwrite its input" in capsys.readouterr().err
    assert export.stat().st_ino == before
