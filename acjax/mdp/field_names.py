"""Matching of column headings and file keys to the fields of an MDP, and detection of near misses."""

import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from acjax import checks

FLAGS = dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y"], True)
FLAGS |= dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n", ""], False)

_DISCOUNT_NAMES = "discount gamma discountfactor"
_COLUMN_NAMES = {
    "state": "state idstatefrom",
    "action": "action idaction",
    "next_state": "nextstate next idstateto",
    "probability": "probability prob",
    "reward": "reward",
    "terminal": "terminal terminated done ends isterminal isterminated isdone",
    "discount": _DISCOUNT_NAMES,
    "model": "idoutcome idmodel model modelid mdp",
}
KEY_NAMES = {
    "transitions": "transitions p",
    "rewards": "rewards r",
    "discount": _DISCOUNT_NAMES,
    "initial": "initial mu initialdistribution",
    "terminal": "terminal terminalstates",
    "axes": "axes",
    "state_names": "statenames",
    "action_names": "actionnames",
}
_COLUMNS = {name: field for field, names in _COLUMN_NAMES.items() for name in names.split()}
_KEYS = {name: field for field, names in KEY_NAMES.items() for name in names.split()}
_SPECIFIC_SYNONYMS = {
    "discount": "discount discounting gamma \N{GREEK SMALL LETTER GAMMA}",
    "initial": "initial init isd",
    "terminal": "terminal terminated termination done absorbing",
    "axes": "axes axis",
    "state_names": "statenames statelabels",
    "action_names": "actionnames actionlabels",
}
_GENERIC_SYNONYMS = {
    "discount": "disc df beta",
    "initial": "start starting begin first mu \N{GREEK SMALL LETTER MU} rho prior p0 d0 s0 x0",
    "terminal": "term end ends ended ending final finished goal goals stop last over sink exit continues",
}
_PREFIX = "is|has|not|non|next|episode|state"
_SUFFIX = (
    "states?|flags?|mask|factor|rate|distribution|distrib|dist|law|probabilit(?:y|ies)|probs?|ids?|indices|list|"
    "vector|order|percent|pct|[0-9]"
)
_METADATA = "time|timestamp|date|at|by|reason|note|comment|initials|seed|policy|epsilon|temperature|step"


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def match_column(heading: str) -> str | None:
    """Return the field that a column `heading` names. Case and punctuation are ignored."""
    return _COLUMNS.get(_normalize_name(heading))


def match_key(key: str) -> str | None:
    """Return the argument of `MDP` that a JSON or npz `key` names. Punctuation is significant in P and R."""
    name = _normalize_name(key)
    return _KEYS.get(name if len(name) > 1 else key.strip().casefold())


def find_near_miss(
    name: str, fields: Iterable[str], get_values: Callable[[], list[str]], states: Sequence[str] = ()
) -> str | None:
    """Return the one of `fields` that the unrecognised `name` probably means, or None if it is unrelated.

    A specific synonym, alone or with qualifiers, can only mean the field. A generic one also needs plausible values.

    Args:
        get_values: returns the entries under `name`. It is called only if the name alone does not decide.
        states: the state names, for a file's array; a column, which has one entry per outcome, has none.
    """
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())
    if not words or any(re.fullmatch(_METADATA, word) for word in words):
        return None
    joined = "".join(words)
    stems = {joined, re.sub(f"^(?:{_PREFIX})*(.+?)(?:{_SUFFIX})*$", r"\1", joined)}
    for field in fields:
        specific, generic = _SPECIFIC_SYNONYMS[field].split(), _GENERIC_SYNONYMS.get(field, "").split()
        # "initial_q" is a correctly spelled compound, and not a misspelling of "initial".
        is_compound = not set(specific).isdisjoint(words)
        if stems.intersection(specific) or (not is_compound and _has_misspelling(stems, specific)):
            return field
        has_substring = any(len(synonym) > 4 and synonym in joined for synonym in specific)
        is_related = has_substring or _has_misspelling(words, specific) or not set(generic).isdisjoint((*words, *stems))
        if is_related and _has_plausible_values(field, get_values(), states):
            return field
    return None


def _has_misspelling(words: Iterable[str], expected_words: Iterable[str]) -> bool:
    """Return whether a word is an expected word, apart from the order of its letters or one or two typos."""
    for word, expected in itertools.product(words, expected_words):
        if word[0] == expected[0]:
            edit_count = sum(line[0] in "+-" for line in difflib.ndiff(word, expected))
            if sorted(word) == sorted(expected) or edit_count <= (2 if len(expected) > 4 else 1):
                return True
    return False


def _has_plausible_values(field: str, entries: list[str], states: Sequence[str]) -> bool:
    values = {entry.strip() for entry in set(entries)}
    fractions = {value for value in values if re.fullmatch(r"0?[.,]0*[1-9][0-9]*|[0-9.]+(e-[0-9]+|%)", value)}
    if field == "discount":
        return len(values) == 1 and values == fractions
    if field not in ("initial", "terminal") or not values:
        return False
    if len(values) == len(entries) and values <= {*states, *map(str, range(len(states)))}:
        return True
    flags = {True if field == "initial" and value in fractions else FLAGS.get(value.casefold()) for value in values}
    return True in flags and None not in flags and len(states) in (0, len(entries))


def find_columns(headings: Sequence[str]) -> dict[str, int]:
    """Return the index of each recognised column."""
    indices: dict[str, int] = {}
    for index, heading in enumerate(headings):
        if (field := match_column(heading)) in indices:
            duplicates = checks.format_list([headings[indices[field]].strip(), heading.strip()])
            raise ValueError(f"The header has two columns for {field} ({duplicates}). Remove one.")
        if field:
            indices[field] = index
    return indices
