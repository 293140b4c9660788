"""An MDP from a file, a Gymnasium name or a built-in name."""

import ast
import contextlib
import inspect
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from acjax import checks
from acjax.files import PathLike
from acjax.mdp.array_file import Arguments, extract_arguments
from acjax.mdp.csv_file import read_table
from acjax.mdp.families import FAMILIES
from acjax.mdp.gym import from_gymnasium, make_environment
from acjax.mdp.labels import LabelledArray, States
from acjax.mdp.model import MDP, SAVED_FORMAT
from acjax.mdp.terminal import TerminalUnion

MAX_TEXT_BYTES = 500_000_000
_FLOATS_PER_TEXT_BYTE = 2  # while it is parsed
_EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".npz")
_KEYWORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load_mdp(
    source: PathLike,
    discount: float | None = None,
    initial: LabelledArray | None = None,
    terminal: States | None = None,
    *,
    axes: str | None = None,
    keys: Mapping[str, str] | None = None,
) -> MDP:
    """Read a CSV, npz or JSON file, "gym:FrozenLake-v1", or a built-in such as "garnet:states=8,actions=4".

    Args:
        discount, initial: override the source's values. If it has no discount, the default is 0.9,
            or 0.99 for Gymnasium.
        terminal: additional states whose entry ends the episode.
        axes: the order of a transition array's axes, such as "action,state,next".
        keys: other names for a file's arrays, as in {"transitions": "T"}. Like `axes`, it applies only to
            npz and JSON files of dense arrays.
    """
    path, (name, _, options) = Path(source).expanduser(), str(source).partition(":")
    overrides: Arguments = {"discount": discount, "initial": initial, "terminal": terminal}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if path.suffix.lower() in _EXTENSIONS:
        with prefix_errors(path):
            return _read_file(path, overrides, axes, keys or {})
    if name == "gym":
        # An id may have a module prefix, so the options start at the last colon before the first "=".
        environment_id, *option_text = re.split(r":(?=[^:=]*=|$)", options, maxsplit=1)
        _reject_array_options("a Gymnasium environment", axes, keys)
        overrides.pop("terminal", None)
        mdp = from_gymnasium(make_environment(environment_id, _parse_options("".join(option_text))), **overrides)
        return mdp if terminal is None else mdp.replace(terminal=terminal)
    if name in FAMILIES:
        _reject_array_options(f"the built-in {name}", axes, keys)
        arguments = _parse_options(options)
        for key in arguments:
            checks.validate_choice(f"An option of {name}", key, inspect.signature(FAMILIES[name]).parameters)
        return _apply_overrides(FAMILIES[name](**arguments), overrides)
    raise ValueError(
        f"{source} is not a recognised MDP source. Pass a file ending in {', '.join(_EXTENSIONS)}, gym:NAME, "
        f"or one of {', '.join(FAMILIES)}."
    )


def _parse_options(text: str) -> dict[str, object]:
    """Parse "states=8,slip=0.1". A value is a boolean or null keyword, a Python literal, or else a string."""
    options: dict[str, object] = {}
    for item in filter(str.strip, re.split(r",(?![^\[(=]*[\])])", text)):  # not at a comma inside brackets
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise ValueError(f"Options are written name=value, as in garnet:states=8,actions=4; got {item!r}.")
        if name in options:
            raise ValueError(f"The option {name} appears twice in {text!r}. Keep one.")
        is_keyword = value.casefold() in (*_KEYWORDS, "none", "null")
        try:
            options[name] = _KEYWORDS.get(value.casefold()) if is_keyword else ast.literal_eval(value)
        except ValueError, SyntaxError, TypeError:
            options[name] = value
    return options


def _apply_overrides(mdp: MDP, overrides: Arguments) -> MDP:
    return mdp.replace(**overrides) if overrides else mdp


def _reject_array_options(source: str, axes: str | None, keys: Mapping[str, str] | None) -> None:
    if axes or keys:
        option = f"axes={axes!r}" if axes else f"keys={keys!r}"
        raise ValueError(f"{option} applies only to npz and JSON files of dense arrays, not to {source}. Remove it.")


@contextlib.contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to the message of each error raised while it is read."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}). Save it again as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON, or holds more than one model. {error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is not an npz file, or it is damaged ({error}). Write it with numpy.savez.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"It has {size:,} bytes, and the limit for text is {MAX_TEXT_BYTES:,}. Save it as npz.")
    checks.validate_memory("Reading it", _FLOATS_PER_TEXT_BYTE * size, "Save it as npz.")
    return path.read_text(encoding="utf-8-sig")


def read_arrays(path: Path) -> ArrayLike | Mapping[str, ArrayLike]:
    """Return the contents of a JSON or npz file. An npz file's arrays are read on access."""
    if path.suffix.lower() != ".npz":
        return json.loads(_read_text(path), object_pairs_hook=_reject_duplicate_keys)
    archive = _NpzArchive(path, allow_pickle=False)  # type: ignore[arg-type]  # it also opens paths
    size = sum(member.file_size for member in archive.zip.infolist()) if archive.zip else 0
    checks.validate_memory("Reading it", size / 2, "List only the outcomes of positive probability, in a CSV file.")
    return archive


class _NpzArchive(np.lib.npyio.NpzFile):
    """An npz file whose read errors name the array."""

    def __getitem__(self, key: str) -> np.ndarray:
        try:
            return super().__getitem__(key)
        except ValueError as error:
            raise ValueError(f"Its array {key} cannot be read ({error}). Save arrays of numbers or text.") from None


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(mapping := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"The key {key!r} appears twice. Keep one.")
    return mapping


def _read_file(path: Path, overrides: Arguments, axes: str | None, keys: Mapping[str, str]) -> MDP:
    if path.suffix.lower() not in (".json", ".npz"):
        _reject_array_options("a CSV file", axes, keys)
        return MDP.from_outcomes(read_table(_read_text(path)), **overrides)
    if not isinstance(arrays := read_arrays(path), Mapping):
        raise ValueError('It must hold one model, an object with "transitions" and "rewards", not several or a list.')
    if "acjax_mdp_format" in arrays:
        saved_arrays = cast(Mapping[str, np.ndarray], arrays)
        if saved_arrays["acjax_mdp_format"] > SAVED_FORMAT:
            raise ValueError("It was saved by a later acjax. Upgrade acjax.")
        _reject_array_options("a file written by MDP.save", axes, keys)
        try:
            return _apply_overrides(MDP.from_arrays(saved_arrays), overrides)
        except KeyError as error:
            raise ValueError(f"It has acjax_mdp_format, but {error.args[0]}. Write it with MDP.save.") from None
    terminal = overrides.pop("terminal", None)  # it adds to the file's terminal states
    arguments = extract_arguments(arrays, axes, keys, overrides)
    if terminal is not None:
        arguments["terminal"] = TerminalUnion((arguments.get("terminal"), terminal))
    return MDP(**arguments)
