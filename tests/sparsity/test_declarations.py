import importlib

from sparsetrain.base.declarations import is_installed


def test_a_library_in_a_folder_of_any_name_is_told_from_the_users_file_beside_it(
    tmp_path, monkeypatch
):
    (tmp_path / "far_library-1.dist-info").mkdir()
    (tmp_path / "far_library-1.dist-info/RECORD").write_text("far_library.py,,\n")
    for name in ("far_library", "near_script"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed(importlib.import_module("far_library"))
    assert not is_installed(importlib.import_module("near_script"))
