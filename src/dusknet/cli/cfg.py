"""The commands `cfg` and `models`, for the networks that come with dusknet and published ones."""

from pathlib import Path

from dusknet.errors import DusknetError, suggest_spelling
from dusknet.formats.writing import write_text
from dusknet.formats.zoo import MODELS

SHIPPED = Path(__file__).parents[1] / "cfg"


def copy_cfg(*names: str) -> None:
    texts = {each.stem: each.read_text("utf-8") for each in SHIPPED.glob("*.cfg")}
    if not names:
        for name, text in sorted(texts.items()):
            print(f"{name:14}{text.splitlines()[0].removeprefix('#')}")
    for name in (each.removesuffix(".cfg") for each in names):
        if name not in texts:
            hint = suggest_spelling(name, texts) or "; `dusknet cfg` lists them"
            raise DusknetError(f"no cfg is called {name}{hint}")
        if (path := Path(f"{name}.cfg")).exists():
            raise DusknetError("exists already, and is left as it is", path)
        write_text(path, texts[name])
        print(f"Wrote {path}")


def list_models() -> None:
    rows = [("Name", "Input", "Download", "Licence", "Source")]
    for name, model in MODELS.items():
        megabytes = f"{model.weights.size / 1e6:.1f} MB"
        rows.append((name, str(model.input_size), megabytes, model.licence, model.source))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("\nEach detects COCO's 80 classes. Try one: dusknet predict yolov4-tiny photo.jpg")
