"""A `torch.export` archive as a zip of JSON. Its pickles and its weights are never opened."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

from msgspec import Struct

from autoshard_cli.errors import InputError

SCHEMA_MAJOR = 8  # torch._export.serde.schema.SCHEMA_VERSION; a minor version only adds fields
MAX_JSON_BYTES = 256 * 2**20
MAX_CONSTANT_BYTES = 32 * 2**10

_RESAVE = "Write it with torch.export.save(torch.export.export(model, inputs), path)."


class Archive(Struct, frozen=True):
    program: Any
    storages: dict[str, str]  # where each weight's bytes lie; tied weights share a place, and meta tensors have none
    constants: dict[str, bytes]  # the small tensors that `forward` spells out, such as torch.tensor(0.5)


def read_archive(path: Path) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
        raise InputError(f"not a torch.export archive, or a truncated one: {error}", _RESAVE) from None


def _read(archive: zipfile.ZipFile) -> Archive:
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}

    def load(name: str) -> Any:
        if sizes[name] > MAX_JSON_BYTES:
            raise InputError(f"{name} expands to {sizes[name]:,} bytes, past the limit of {MAX_JSON_BYTES:,}")
        with archive.open(name) as entry:
            return json.loads(entry.read(sizes[name]))

    entry = _program_entry(list(sizes))
    program = load(entry)
    if (major := program["schema_version"]["major"]) != SCHEMA_MAJOR:
        raise InputError(
            f"torch.export schema version {major} is unknown; autoshard reads version {SCHEMA_MAJOR}",
            "Export the model again with a PyTorch release that writes that version, such as 2.13.",
        )
    root, model = Path(entry).parent.parent, Path(entry).stem
    storages, constants = {}, {}
    for kind in ("weights", "constants"):
        index = (root / "data" / kind / f"{model}_{kind}_config.json").as_posix()
        for name, payload in (load(index)["config"] if index in sizes else {}).items():
            place = (root / "data" / kind / payload["path_name"]).as_posix()
            if sizes.get(place) and not payload["use_pickle"]:
                storages[name] = place
                if kind == "constants" and sizes[place] <= MAX_CONSTANT_BYTES:
                    with archive.open(place) as stored:
                        constants[name] = stored.read(sizes[place])
    return Archive(program, storages, constants)


def _program_entry(names: list[str]) -> str:
    programs = [name for name in names if Path(name).match("models/*.json")]
    if len(programs) == 1:
        return programs[0]
    if programs:
        listed = ", ".join(Path(name).stem for name in programs)
        raise InputError(f"the archive holds several programs: {listed}", "Save the one to plan by itself.")
    if any(name.endswith("data.pkl") for name in names):
        raise InputError("this is a pickle from torch.save or TorchScript, not a torch.export archive", _RESAVE)
    if "serialized_exported_program.json" in names:
        raise InputError("the archive has the layout of an early PyTorch 2", "Export it again with a current release.")
    raise InputError("the archive holds no exported program (models/model.json)", _RESAVE)
