"""The stored form of a result: netCDF through xarray. docs/results.md describes the format."""

import hashlib
import io
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from acjax.files import PathLike, write_atomically
from acjax.mdp.model import MDP
from acjax.mdp.outcomes import OutcomeRows
from acjax.results.summary import JsonObject

if TYPE_CHECKING:
    import xarray

FORMAT = 1
_CHECKSUM_ATTRIBUTE = "acjax_sha256"
_TRAILER_PREFIX = b"acjax_crc32"
_TRAILER_SIZE = len(_TRAILER_PREFIX) + 4
_MDP_AXES = dict.fromkeys(OutcomeRows._fields, ("outcome",)) | {"initial": ("state",), "discount": ()}
type Variable = tuple[tuple[str, ...], np.ndarray]  # axis names and values
type ResultArguments = tuple[MDP | None, JsonObject, JsonObject, dict[str, Variable]]  # of `Result.__init__`


def build_dataset(variables: Mapping[str, Variable], mdp: MDP | None) -> xarray.Dataset:
    """Return a dataset that shares its numeric arrays with `variables`, labelled with the names of `mdp`."""
    import pandas
    import xarray

    shared = {  # xarray copies a coordinate unless it is already an index
        name: (axes, pandas.Index(values, copy=False) if axes == (name,) and values.dtype.kind in "if" else values)
        for name, (axes, values) in variables.items()
    }
    labels = {"state": np.array(mdp.state_names), "action": np.array(mdp.action_names)} if mdp else {}
    return xarray.Dataset(shared | labels)


def add_metadata(
    dataset: xarray.Dataset, kind: str, mdp: MDP | None, settings: JsonObject, provenance: JsonObject
) -> xarray.Dataset:
    """Return a shallow copy of `dataset` with the MDP's arrays and the file's attributes."""
    if mdp:
        arrays = mdp.to_arrays()
        dataset = dataset.assign({f"mdp_{name}": (axes, arrays[name]) for name, axes in _MDP_AXES.items()})
    metadata = {"settings": json.dumps(settings), "provenance": json.dumps(provenance)}
    return dataset.assign_attrs(acjax_format=FORMAT, kind=kind, **metadata)


def write_dataset(dataset: xarray.Dataset, path: PathLike) -> None:
    """Replace `path` atomically. The file is built in memory, since HDF5 does not recover from a full disk."""
    buffer = io.BytesIO()
    dataset.assign_attrs({_CHECKSUM_ATTRIBUTE: _compute_checksum(dataset)}).to_netcdf(buffer, engine="h5netcdf")
    buffer.seek(0, io.SEEK_END)
    buffer.write(_make_trailer(buffer.getbuffer()))
    write_atomically(path, buffer.getvalue())


def _make_trailer(content: memoryview) -> bytes:
    """Return a CRC to check before parsing, since HDF5 can loop forever on a damaged heap. It ignores the trailer."""
    return _TRAILER_PREFIX + zlib.crc32(content).to_bytes(4)


def _compute_checksum(dataset: xarray.Dataset) -> str:
    """Hash the values and not their encoding, so that a file stays valid when a netCDF tool compresses it."""
    digest = hashlib.sha256(json.dumps([dataset.attrs[name] for name in ("kind", "settings", "provenance")]).encode())
    for name in sorted(map(str, dataset.variables)):
        variable = dataset.variables[name]
        digest.update(json.dumps([name, variable.dims, variable.shape]).encode())
        if (values := variable.values).dtype.kind in "OSUT":
            digest.update(json.dumps(values.tolist()).encode())
        else:
            is_nan = np.isnan(values)  # NaN has many encodings
            digest.update(np.ascontiguousarray(np.where(is_nan, np.nan, values) if is_nan.any() else values, "<f8"))
    return digest.hexdigest()


def read_file(path: PathLike, content: bytes | None = None) -> tuple[str, ResultArguments]:
    """Return the kind and the contents of the result at `path`. Pass `content` if the file is already in memory."""
    import xarray

    content = Path(path).expanduser().read_bytes() if content is None else content
    trailer = content[-_TRAILER_SIZE:]
    has_trailer = trailer.startswith(_TRAILER_PREFIX)
    try:
        if has_trailer and trailer != _make_trailer(memoryview(content)[:-_TRAILER_SIZE]):
            raise ValueError("its bytes do not match the checksum at its end")
        buffer = io.BytesIO(content)
        dataset = xarray.load_dataset(buffer, engine="h5netcdf", decode_times=False, decode_timedelta=False)
        if (version := int(dataset.attrs["acjax_format"])) <= FORMAT:
            # A valid trailer covers every byte. Other tools drop the trailer but keep the attribute.
            checksum = None if has_trailer else dataset.attrs.get(_CHECKSUM_ATTRIBUTE)
            if checksum is not None and checksum != _compute_checksum(dataset):
                raise ValueError(f"its contents do not match the checksum in the attribute {_CHECKSUM_ATTRIBUTE}")
            return dataset.attrs["kind"], _decode_dataset(dataset)
    except MemoryError:
        raise
    except Exception as error:  # h5py raises many types for a damaged file
        raise ValueError(f"{path} is not a result saved by acjax, or it is damaged ({error}).") from None
    raise ValueError(f"{path} has format {version}, and this acjax reads up to {FORMAT}. Upgrade acjax.")


def _decode_dataset(dataset: xarray.Dataset) -> ResultArguments:
    variables = {str(name): (tuple(map(str, item.dims)), item.values) for name, item in dataset.variables.items()}
    mdp = None
    if "mdp_discount" in variables:
        arrays = {name: variables.pop(f"mdp_{name}")[1] for name in _MDP_AXES}
        mdp = MDP.from_arrays(arrays | {f"{axis}_names": variables.pop(axis)[1] for axis in ("state", "action")})
    return mdp, json.loads(dataset.attrs["settings"]), json.loads(dataset.attrs["provenance"]), variables
