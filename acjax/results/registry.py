"""The result type of each experiment, by the kind that a file stores."""

from acjax import checks
from acjax.files import PathLike
from acjax.results import storage
from acjax.results.bandit import Bandit
from acjax.results.base import Result
from acjax.results.benchmark import Benchmark
from acjax.results.convergence import Convergence
from acjax.results.fluctuations import Fluctuations
from acjax.results.inspection import Inspection
from acjax.results.limit_path import LimitPath
from acjax.results.prediction import Prediction
from acjax.results.simulation import Simulation
from acjax.results.sweep import Sweep
from acjax.results.two_timescale import TwoTimescale

_LEARNING_TYPES = LimitPath, Simulation, Convergence, TwoTimescale
_OTHER_TYPES = Sweep, Prediction, Fluctuations, Inspection, Bandit, Benchmark
_RESULT_TYPES: dict[str, type[Result]] = {cls.kind: cls for cls in (*_LEARNING_TYPES, *_OTHER_TYPES)}


def read_result(path: PathLike, content: bytes | None = None) -> Result:
    """Return the result stored at `path`. Pass `content` if the file is already in memory."""
    kind, arguments = storage.read_file(path, content)
    return _RESULT_TYPES[checks.validate_choice("The kind of a stored result", kind, _RESULT_TYPES)](*arguments)
