from dusknet.formats.lists import list_images


def test_linked_folders_are_searched_once_each(tmp_path):
    for name in "set/dogs/1.png", "disk/cats/2.png", "disk/other.png", "unrelated.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {
        "set/cats": "disk/cats",
        "set/cats_again": "disk/cats",
        "set/alias": "set/dogs",
        "set/dogs/loop": "set",
        "set/up": "",
        "disk/cats/up": "disk",
        "set/itself": "set/itself",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    folder = tmp_path / "set"
    assert list_images(folder) == [folder / "cats/2.png", folder / "dogs/1.png"]
