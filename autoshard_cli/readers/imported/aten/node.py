"""What an ATen converter is told. It is called as `converter(out, *positional, **keyword)`, like the operator."""

from msgspec import Struct

from autoshard_cli.ops.rule import Shape
from autoshard_cli.readers.imported.lowering.draft import Draft


class Out(Struct, frozen=True):
    """The results that the file declares. Whatever a converter returns is checked against them, and cast to them."""

    draft: Draft
    key: str  # the name that the converter is listed under
    results: list[tuple[Shape, str]]

    @property
    def shape(self) -> Shape:
        return self.results[0][0]

    @property
    def dtype(self) -> str:
        return self.results[0][1]
