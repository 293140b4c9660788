"""Conversion of flat arrays to the variables of a result."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from acjax.array_types import AnyArray
from acjax.ir.spec import AlgorithmSpec
from acjax.results.base import PARAMETER_PREFIX
from acjax.results.storage import Variable

type Variables = dict[str, Variable]


def build_table_variables(
    spec: AlgorithmSpec,
    parameters: Float[np.ndarray, "*batch parameter"],
    batch_axes: tuple[str, ...],
    prefix: str = PARAMETER_PREFIX,
) -> Variables:
    """Return one variable for each table. An axis without a unique name is named after its table and index."""
    variables: Variables = {}
    for table, values in zip(spec.tables, spec.split_tables(parameters).values(), strict=True):
        table_axes = [
            axis if isinstance(axis, str) and axis not in table.axes[:i] else f"{table.name}_axis_{i}"
            for i, axis in enumerate(table.axes)
        ]
        variables[prefix + table.name] = (*batch_axes, *table_axes), values
    return variables


def build_row_variables(arrays: Mapping[str, AnyArray], batch_sizes: Mapping[str, int]) -> Variables:
    """Return a variable for each [point, state] or [point, state, action] array, with point split into batch axes."""
    return {
        name: (
            (*batch_sizes, *("state", "action")[: array.ndim - 1]),
            np.array(array).reshape(*batch_sizes.values(), *array.shape[1:]),
        )
        for name, array in arrays.items()
    }


def build_scalar_variables(values: Mapping[str, ArrayLike | None], name_format: str = "{}") -> Variables:
    """Return a float variable for each value that is not None."""
    return {name_format.format(name): ((), np.array(item, float)) for name, item in values.items() if item is not None}
