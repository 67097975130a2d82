"""Submits runs to a Slurm cluster through submitit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlprompt.errors import UserError, one_line
from vlprompt.experiments import grid
from vlprompt.experiments.planning import Run

MAX_REQUEUES = 20


@dataclass
class Cluster:
    partition: str = ""
    account: str = ""
    minutes: int = 240
    gpus: int = 1
    cpus: int = 10
    runs_per_job: int = 1


@dataclass
class Job:
    """Runs travel in submitit's pickle, so no name or path of theirs is ever read by a shell."""

    runs: Sequence[Run]
    force: bool

    def __call__(self) -> None:
        failed = [outcome for outcome in grid.perform_all(self.runs, self.force) if outcome.state in grid.FAILURES]
        if failed:
            raise UserError("\n".join(f"{outcome.folder}: {outcome.message}" for outcome in failed))

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit. Runs resume, so the job is queued as it is."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit(runs: Sequence[Run], output: str, cluster: Cluster, force: bool = False) -> list[Any]:
    """Queues one job array, and returns submitit's jobs."""
    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs the extra: pip install '.[slurm]'.") from None
    if "%" in str(Path(output).absolute()):
        raise UserError("Slurm expands % in the path of a job's log. Choose an output folder with none in its path.")
    options = {"partition": cluster.partition, "account": cluster.account, "gpus_per_node": cluster.gpus}
    size = cluster.runs_per_job
    try:
        executor = submitit.SlurmExecutor(Path(output, ".slurm"), max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name="vlprompt",
            time=cluster.minutes,
            cpus_per_task=cluster.cpus,
            **{name: value for name, value in options.items() if value},
        )
        return executor.submit_array([Job(runs[i : i + size], force) for i in range(0, len(runs), size)])
    except RuntimeError as error:
        raise UserError(f"Slurm did not take the jobs: {one_line(error)}") from None
