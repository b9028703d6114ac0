"""A class hierarchy, as YOLO9000 uses: one `name parent` line a class, with -1 for a root."""

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.text import quote_excerpt, read_lines


def read_tree(path: StrPath, classes: int) -> list[int]:
    """Each class's parent. Siblings stand together, after their parent."""
    parents: list[int] = []
    for number, text in read_lines(path):
        word = text.split()[-1]
        if word != "-1" and not (word.isdecimal() and int(word) < len(parents)):
            cause = (
                f"expected a name and the number of an earlier class, found {quote_excerpt(text)}"
            )
            raise DusknetError(cause, path, number)
        parents.append(int(word))
    if len(parents) != classes:
        raise DusknetError(f"has {len(parents)} classes, but the layer has {classes}", path)
    return parents
