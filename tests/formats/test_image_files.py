from relscene.formats.image_files import find_images


def test_find_images_skips_and_counts_other_files(tmp_path, caplog):
    caplog.set_level("INFO")
    for name in ("b.JPG", "a.webp", "notes.txt", "._b.JPG", "sub/c.heic", ".cache/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    paths = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path)]
    assert paths == ["a.webp", "b.JPG", "sub/c.heic"]
    assert "3 skipped" in caplog.text and ".txt: 1" in caplog.text


def test_find_images_follows_symlinks_and_visits_directories_once(tmp_path):
    for name in ("root/a.jpg", "linked/b.jpg", "sibling/c.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    links = {"root/link": "linked", "root/repeat": "linked", "linked/cycle": "root", "root/up": "."}
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert list(find_images(tmp_path / "root")) == [
        tmp_path / "root/a.jpg",
        tmp_path / "root/link/b.jpg",
    ]
