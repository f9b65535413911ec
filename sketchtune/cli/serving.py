"""The commands that compile a model into a file, and run one on arrays from files."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from sketchtune.api import DEFAULT_DATABASE
from sketchtune.cli.models import OnnxOrSaved, Strict, compiled_model, pairs
from sketchtune.cli.options import Db, Operators, Shapes, Target, Winograd
from sketchtune.cli.spelling import is_model
from sketchtune.errors import Error
from sketchtune.report.text import printable
from sketchtune.runtime.model.file import LIBRARIES, is_saved_model
from sketchtune.runtime.replacing import replacing


def compile(
    model: OnnxOrSaved,
    output: Annotated[Path, Option("--output", "-o", help="The saved model; or for C programs, a .so or .o file.")],
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: Target = "cpu",
    strict: Strict = False,
    name: Annotated[str | None, Option(help="The C function's name. [default: the file's]")] = None,
) -> None:
    """Compile a model on the best records, and save it or export it for C."""
    if name is not None and output.suffix not in LIBRARIES:
        raise Error(f"--name is for a file that ends in {' or '.join(LIBRARIES)}")
    holds_other = output.exists() and output.stat().st_size and not is_saved_model(output)
    if output.suffix not in LIBRARIES and (is_model(output.name) or holds_other):
        raise Error(f"{output} is not a saved model, and may be needed; name another file, such as model.st")
    _require_folder(output)
    compiled = compiled_model(model, shape, operator, winograd, db, target, strict)
    if output.suffix in LIBRARIES:
        written = " and ".join(map(str, compiled.export(output, name)))
    else:
        compiled.save(written := str(output))
    print(printable(f"wrote {written}, for {compiled.target}"))


def run(
    model: OnnxOrSaved,
    inputs: Annotated[
        list[str] | None,
        Option("--input", "-i", help="An input, or a .npz file of several; may be repeated.", metavar="NAME=FILE.npy"),
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npz file for the outputs.")] = None,
    shape: Shapes = None,
    operator: Operators = None,
    winograd: Winograd = True,
    db: Db = DEFAULT_DATABASE,
    target: Target = "cpu",
    strict: Strict = False,
) -> None:
    """Run a model on arrays from NumPy's files, and print its outputs or write them."""
    arrays: dict[str, Any] = {}
    for source, name, array in _arrays(inputs or ()):
        if name in arrays:
            raise Error(f"input {name!r} is given twice; give it once")
        if output and output.exists() and output.samefile(source):
            raise Error(f"writing to {output} would replace an input; name another file")
        arrays[name] = array
    if output and output.suffix != ".npz":
        raise Error(f"the outputs go into one of NumPy's archives, so {output} must end in .npz")
    if output:
        _require_folder(output)
    given = {name: array.shape for name, array in arrays.items()}
    outputs = compiled_model(model, shape, operator, winograd, db, target, strict, given)(arrays)
    if output:
        _write(outputs, output)
    for name, array in outputs.items():
        print(printable(f"{name}: {array.dtype}{list(array.shape)}"), *[array] * (not output), sep="\n")


def _arrays(items: Sequence[str]) -> Iterator[tuple[str, str, Any]]:
    """Yield each input's file, name and array. Nothing in a file is unpickled."""
    archives = [item for item in items if item.endswith(".npz")]
    named = pairs([item for item in items if item not in archives], "--input", "input=image.npy")
    for name, path in (*(("", path) for path in archives), *named):
        try:
            with open(path, "rb") as file:
                found = np.load(file)
                if isinstance(found, np.ndarray) != bool(name):
                    raise ValueError("its contents do not go with its name")
                yield from ((path, key, array) for key, array in ({name: found} if name else found).items())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            reason = error.strerror if isinstance(error, OSError) else "it holds no plain arrays"
            raise Error(f"cannot read {path}: {reason}; give a file from numpy.save or numpy.savez") from None


def _write(outputs: Mapping[str, Any], path: Path) -> None:
    """Write what `numpy.savez` would, which takes the names as keywords and so cannot store one called "file"."""
    with replacing(path, "the outputs") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}; make it, or choose another path")
