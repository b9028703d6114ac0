"""The `cfg` command, which lists and copies the networks that come with dusknet."""

from pathlib import Path

from dusknet.errors import DusknetError, suggest_spelling
from dusknet.formats.writing import write_text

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
