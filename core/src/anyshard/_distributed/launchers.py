"""Reads this process's place in the job from the variables of torchrun, mpirun or srun."""

from __future__ import annotations

import os
import re
import socket
import warnings
import zlib

import attrs

from anyshard._errors import ConfigError

LOOPBACK = "127.0.0.1"
# Below the ports that Linux hands out by itself, and below torchrun's 29500.
_PORTS = range(20000, 29500)


@attrs.frozen(kw_only=True)
class Launcher:
    """A program that starts one process per rank, and the variables that it gives each."""

    name: str
    size: str
    rank: str
    local_rank: str
    local_size: str = ""
    hosts: str = ""
    """A list of the job's hosts in Slurm's notation, starting with rank 0's."""
    job: tuple[str, ...] = ()
    """Together these differ between jobs that run at the same time."""

    @property
    def gives_local_rank(self) -> bool:
        return bool(_given(self.local_rank))

    def number(self, variable: str) -> int:
        text = self.text(variable)
        if not text.isdecimal():
            raise ConfigError(f"{variable} must be a whole number, not {text!r}.")
        return int(text)

    def text(self, variable: str) -> str:
        if not _given(variable):
            raise ConfigError(
                f"{self.size} says that {self.name} started {_given(self.size)} ranks, but "
                f"{variable} is not set. Set it on every rank; or, if the processes are separate "
                "runs, set WORLD_SIZE=1."
            )
        return _given(variable)

    def meeting_point(self) -> tuple[str, int]:
        """Where rank 0 listens. MASTER_ADDR and MASTER_PORT win over what the job suggests."""
        if self is TORCHRUN or _given("MASTER_PORT"):
            port = self.number("MASTER_PORT")
            if port >= 1 << 16:
                raise ConfigError(f"MASTER_PORT must be below 65536, not {port}.")
        else:
            job = " ".join(map(_given, self.job))
            if self is _HYDRA and _given(self.local_size) == _given(self.size):
                job += f" {_hydra_proxy()}"
            port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
        if not _given("MASTER_ADDR") and self is not TORCHRUN:
            if self.hosts:
                return _first_host(self.text(self.hosts)), port
            if _given(self.local_size) == _given(self.size):
                return LOOPBACK, port
        return self.text("MASTER_ADDR"), port


TORCHRUN = Launcher(name="torchrun", size="WORLD_SIZE", rank="RANK", local_rank="LOCAL_RANK")
_OPEN_MPI = Launcher(
    name="mpirun",
    size="OMPI_COMM_WORLD_SIZE",
    rank="OMPI_COMM_WORLD_RANK",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_HYDRA = Launcher(
    name="mpirun",
    size="PMI_SIZE",
    rank="PMI_RANK",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    job=("SLURM_JOB_ID",),
)
# Not SLURM_NTASKS, which a batch script and an allocation's shell have too.
_SLURM = Launcher(
    name="srun",
    size="SLURM_STEP_NUM_TASKS",
    rank="SLURM_PROCID",
    local_rank="SLURM_LOCALID",
    hosts="SLURM_STEP_NODELIST",
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


def find_launcher() -> Launcher | None:
    """The innermost one: torchrun may run under mpirun or srun, and mpirun under srun."""
    # srun's own MPI support sets Hydra's size and rank, but not its local rank.
    inside_out = (
        (_OPEN_MPI, _HYDRA, _SLURM) if _given(_HYDRA.local_rank) else (_OPEN_MPI, _SLURM, _HYDRA)
    )
    outer = next((launcher for launcher in inside_out if _given(launcher.size)), None)
    size = _given(TORCHRUN.size)
    # Batch scripts often export WORLD_SIZE, and leave the rank to the launcher.
    if size and (_given(TORCHRUN.rank) or outer is None or size != _given(outer.size)):
        return TORCHRUN
    return None if outer is _SLURM and _in_slurm_terminal() else outer


def rank_and_size() -> tuple[int, int]:
    launcher = find_launcher()
    if launcher is None or (size := launcher.number(launcher.size)) <= 1:
        return 0, 1
    rank = launcher.number(launcher.rank)
    if rank >= size:
        raise ConfigError(f"{launcher.rank} is {rank}, but {launcher.size} is only {size}.")
    return rank, size


def rank() -> int:
    """For work that needs no process group, so RANK counts even without WORLD_SIZE."""
    return TORCHRUN.number(TORCHRUN.rank) if _given(TORCHRUN.rank) else rank_and_size()[0]


def local_rank(size: int) -> int | None:
    """This process's index on its host, in a job of `size` ranks. None if nothing says so."""
    if _given(TORCHRUN.local_rank):
        return TORCHRUN.number(TORCHRUN.local_rank)
    for launcher in (_OPEN_MPI, _HYDRA, _SLURM):
        # A task that starts ranks of its own hands its variables down to them all.
        if _given(launcher.size) == str(size) and _given(launcher.local_rank):
            return launcher.number(launcher.local_rank)
    return None


def warn_of_slurm_terminal() -> None:
    if find_launcher() is None and _given(_SLURM.size) not in ("", "1"):
        warnings.warn(
            f"{_SLURM.size} is {_given(_SLURM.size)}, but this is the terminal of `srun --pty`, "
            "so this process trains alone. Start the ranks with a plain srun, or with torchrun; "
            "to train alone without this warning, set WORLD_SIZE=1.",
            stacklevel=4,
        )


def _in_slurm_terminal() -> bool:
    """A step started from that terminal inherits the variable, but has no terminal itself."""
    if not _given("SLURM_PTY_PORT"):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _hydra_proxy() -> int:
    """MPICH has no job id. On one host, one process holds the far end of every rank's PMI_FD."""
    try:
        with socket.fromfd(int(_given("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            return link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    except (ValueError, OSError, AttributeError) as error:
        raise ConfigError(
            "This mpirun names no job to derive a port from. Set MASTER_PORT."
        ) from error


def _first_host(hosts: str) -> str:
    """From "gpu[07-09,12],cpu1", "gpu07". A lone host is this one."""
    if re.fullmatch(r"[^,\[]+", hosts):
        return LOOPBACK
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _given(variable: str) -> str:
    """Many scripts write -1 for "not distributed"."""
    text = os.environ.get(variable, "").strip()
    return "" if text == "-1" else text
