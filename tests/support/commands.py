import re
from typing import NamedTuple


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def map(self):
        assert self.code == 0, self.err
        return float(re.findall(r"mean average precision \(mAP@.*\) = ([\d.]+), or", self.out)[-1])
