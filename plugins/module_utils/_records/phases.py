"""The phases of a server's life, and the one table of moves between them. docs/operating.md draws it."""

from __future__ import annotations

from enum import Enum

from .._base.errors import FleetError


class Phase(Enum):
    """Only IN_SERVICE counts as done. A run that finds one of the phases on the way there finishes the job."""

    NEW = None
    DRAINING = "draining"  # a hook may have taken it out of the balancer
    DRAINED = "drained"  # its server may have been stopped
    COMMITTED = "committed"  # it has files that nothing has verified
    STARTED = "started"
    VERIFIED = "verified"
    IN_SERVICE = "in service"
    STOPPED = "stopped"  # it has a release without a server
    KEPT_DOWN = "kept down"  # by an operator, also at a boot

    @property
    def is_unverified(self) -> bool:
        return self in (Phase.COMMITTED, Phase.STARTED)


class Move(Enum):
    FIND_SERVER = "record a hand-started server"
    FIND_FILES = "record the files as found"
    LEAVE = "leave service"
    STOP = "stop"
    KEEP_DOWN = "be kept down"
    COMMIT = "commit a release"
    COMMIT_FILES = "commit files alone"
    START = "start"
    VERIFY = "be verified"
    SERVE = "return to service"
    REMOVE = "be removed"


_STOPPING = (Phase.DRAINED, Phase.COMMITTED, Phase.STARTED)
_MAY_RUN = (Phase.DRAINING, *_STOPPING, Phase.VERIFIED, Phase.IN_SERVICE)

MOVES: dict[Move, dict[Phase, Phase]] = {
    Move.FIND_SERVER: dict.fromkeys(Phase, Phase.DRAINING),
    Move.FIND_FILES: dict.fromkeys(Phase, Phase.STOPPED),
    # An unverified phase stays through these two, so that no later run takes the release for a good one.
    Move.LEAVE: {phase: Phase.DRAINING if phase in (Phase.VERIFIED, Phase.IN_SERVICE) else phase for phase in Phase},
    Move.STOP: {phase: phase if phase.is_unverified else Phase.DRAINED for phase in Phase},
    Move.KEEP_DOWN: dict.fromkeys(Phase, Phase.KEPT_DOWN),
    Move.COMMIT: dict.fromkeys(_STOPPING, Phase.COMMITTED),
    Move.COMMIT_FILES: dict.fromkeys(_STOPPING, Phase.STOPPED),
    Move.START: {Phase.COMMITTED: Phase.STARTED},
    Move.VERIFY: dict.fromkeys(_MAY_RUN, Phase.VERIFIED),
    Move.SERVE: {Phase.VERIFIED: Phase.IN_SERVICE},
    Move.REMOVE: dict.fromkeys(_STOPPING, Phase.NEW),
}


def after(phase: Phase, move: Move) -> Phase:
    if phase not in MOVES[move]:
        raise FleetError(
            f"This node's phase is '{phase.value or 'never deployed'}', from which it cannot {move.value}. "
            "Is another deploy running?"
        )
    return MOVES[move][phase]
