import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.projects import ALIGNED_CFG


@pytest.fixture
def photos(project):
    (project / "aligned.cfg").write_text(ALIGNED_CFG.replace("zoom", "close_mosaic=0.5\nzoom"))
    for split in "train", "valid":
        shutil.copytree("images", f"photos/{split}")
    for image in Path("photos/valid").glob("*.png"):  # The same pixels are no longer a copy.
        Image.open(image).save(image, compress_level=0)
    shutil.copy("obj.names", "photos")
    return project / "photos"
