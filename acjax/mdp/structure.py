"""The closed classes, transient states and period of a chain, from its transition graph."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from acjax.mdp.outcomes import OutcomeRows


class Structure(NamedTuple):
    """The chain's classes, among the states that can be reached from the initial distribution."""

    closed_classes: list[np.ndarray]
    transient: np.ndarray
    period: int  # of the first closed class


def classify_states(rows: OutcomeRows, initial: np.ndarray) -> Structure:
    """Classify the chain that takes the outcomes in `rows` and restarts from `initial` when one ends.

    Ending outcomes pass through a restart node, so each needs one edge. Every transition has length 2.
    """
    restart, initial_states = len(initial), np.flatnonzero(initial)
    source = np.append(rows.state, np.full(len(initial_states), restart))
    target = np.append(np.where(rows.ends, restart, rows.next_state), initial_states)
    graph = sparse.csr_array((np.ones(len(source)), (source, target)), shape=(restart + 1, restart + 1))
    source, target = np.repeat(np.arange(restart + 1), np.diff(graph.indptr)), graph.indices  # without duplicates
    graph.data = np.where((source == restart) | (target == restart), 1.0, 2.0)

    classes = [states[states != restart] for states in find_closed_classes(graph, restart)]
    is_transient = np.zeros(restart + 1, bool)
    is_transient[csgraph.breadth_first_order(graph, restart, return_predecessors=False)] = True
    is_transient[np.concatenate(classes)] = False

    depth = csgraph.dijkstra(graph, indices=classes[0][0])
    is_in_class = np.isfinite(depth[source])
    slack = depth[source[is_in_class]] + graph.data[is_in_class] - depth[target[is_in_class]]
    period = int(np.gcd.reduce(slack.astype(np.int64))) // 2
    return Structure(classes, np.flatnonzero(is_transient[:restart]), period)


def find_closed_classes(graph: sparse.csr_array, origin: int) -> list[np.ndarray]:
    """Return the closed classes that can be reached from the node `origin`, each in increasing order."""
    source, target = graph.nonzero()
    _, label = csgraph.connected_components(graph, connection="strong")
    open_classes = label[source[label[source] != label[target]]]
    reached = label[np.sort(csgraph.breadth_first_order(graph, origin, return_predecessors=False))]
    closed = dict.fromkeys(reached[~np.isin(reached, open_classes)].tolist())
    return [np.flatnonzero(label == index) for index in closed]
