"""Each observer turns the hooks of one source into entries of the ledger, and changes nothing."""

from ..watch import Watch
from .averages import Averages
from .checkpoints import Checkpoints
from .compiled import keep_out_of_compiled_code
from .fetches import Fetches
from .gradients import Gradients
from .loaders import Loaders
from .losses import Losses
from .manual_steps import ManualSteps
from .modes import Modes
from .modules import Modules
from .operators import Operators
from .optimizers import Optimizers
from .ranks import Ranks
from .samples import Samples
from .scene import Scene
from .schedules import Schedules
from .targets import Targets
from .terms import Terms

_SOURCES = (
    *(Operators, Modules, Modes, Gradients, Optimizers, Schedules, Losses, Terms, Targets),
    *(Averages, Loaders, Fetches, Samples, Checkpoints, Ranks, ManualSteps),
)


def observe(watch: Watch, *, is_worker: bool) -> None:
    """Put the observers in place. A DataLoader's worker needs only one."""
    scene = Scene(watch)
    for source in [Fetches] if is_worker else _SOURCES:
        try:
            source(scene)
        except Exception as error:
            watch.ledger.fail(source.__name__.lower(), error)
    if not is_worker:
        keep_out_of_compiled_code(watch)
