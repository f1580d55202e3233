"""Resumable, chunked jobs, which are sharded across the processes of `accelerate launch`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch
from pydantic import TypeAdapter

from physpatch.io.files import write_atomically
from physpatch.io.output_directory import OutputDirectory
from physpatch.progress import track_progress

# These are set by torchrun, which `accelerate launch` uses, and by the MPI launchers.
WORLD_SIZE_VARIABLES = "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"
BARRIER_TIMEOUT = timedelta(days=7)  # The default of 30 minutes is shorter than one object's audit.

Item = TypeVar("Item")
Result = TypeVar("Result")
Options = TypeVar("Options", bound=Mapping[str, Any])


class ProcessGroup(Protocol):
    """The part of accelerate's `PartialState` that a job uses."""

    num_processes: int
    process_index: int
    is_main_process: bool
    device: torch.device

    def wait_for_everyone(self) -> None: ...


class SingleProcess:
    """The `ProcessGroup` of a process that was started without a launcher."""

    num_processes = 1
    process_index = 0
    is_main_process = True
    device = torch.device("cpu")

    def wait_for_everyone(self) -> None:
        """Return immediately, because there is no other process."""


def join_process_group(use_cpu: bool = False) -> ProcessGroup:
    """Return the launcher's process group, or `SingleProcess` without a launcher.

    `PartialState` is a process-wide singleton whose first construction fixes the device of every
    later `Accelerator`, so it is constructed only under a launcher.
    """
    if all(int(os.environ.get(name) or 1) <= 1 for name in WORLD_SIZE_VARIABLES):
        return SingleProcess()
    from accelerate import PartialState

    return cast(ProcessGroup, PartialState(cpu=use_cpu, timeout=BARRIER_TIMEOUT))


def assign_process_device(options: Options) -> Options:
    """Join the process group, and return `options` with this process's GPU as its `device`.

    `options` is returned unchanged for a single process, the CPU, or an explicit device index.
    """
    device = options.get("device")
    use_cpu = device == "cpu" or not torch.cuda.is_available()
    process_group = join_process_group(use_cpu)
    if process_group.num_processes > 1 and not use_cpu and device in (None, "cuda"):
        return cast(Options, {**options, "device": str(process_group.device)})
    return options


class Job:
    """A resumable command that every launched process runs on the same output directory.

    Args:
        directory: The value of the `out` option.
        manifest: The inputs that must be unchanged to resume. See `OutputDirectory`.
    """

    def __init__(self, directory: Path, manifest: dict[str, Any]) -> None:
        self.directory = directory
        self.manifest = manifest
        self.process_group = join_process_group()
        self._output = OutputDirectory(directory, manifest)
        self.progress_directory = self._output.progress_directory

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory in the main process, between two barriers for all processes."""
        self.process_group.wait_for_everyone()
        with self._output.lock() if self.process_group.is_main_process else nullcontext():
            self.process_group.wait_for_everyone()
            yield

    def get_shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return the items that are assigned to this process, in round-robin order."""
        return items[self.process_group.process_index :: self.process_group.num_processes]

    def map_chunks(
        self,
        title: str,
        process_chunk: Callable[[Sequence[Item]], Iterable[Result]],
        items: Sequence[Item],
        chunk_size: int,
        result_type: Any,
    ) -> list[Result]:
        """Process the unfinished chunks of this process's shard, and return all chunks' results.

        Chunk boundaries do not depend on the number of processes, so neither do the batches.

        Args:
            title: The label of the progress bar, and the prefix of the checkpoint files.
            process_chunk: Returns the results for one chunk of `items`.
            items: The items of all processes.
            chunk_size: The number of items in a chunk. A resumed job uses its original value.
            result_type: The type of one result, which pydantic uses to store it as JSON.
        """
        adapter = TypeAdapter(list[result_type])
        chunk_size = self._restore_chunk_size(title, chunk_size)
        starts = range(0, len(items), chunk_size)
        checkpoints = {
            start: self.progress_directory / f"{title}-{start:07}.json" for start in starts
        }
        pending_starts = [
            start for start in self.get_shard(starts) if not checkpoints[start].exists()
        ]
        for start in track_progress(pending_starts, title):
            results = list(process_chunk(items[start : start + chunk_size]))
            write_atomically(checkpoints[start], adapter.dump_json(results))
        self.process_group.wait_for_everyone()
        return [
            result
            for checkpoint in checkpoints.values()
            for result in adapter.validate_json(checkpoint.read_bytes())
        ]

    def _restore_chunk_size(self, title: str, chunk_size: int) -> int:
        """Return the first run's `chunk_size`, because another device would select another."""
        path = self.progress_directory / f"{title}.chunk-size"
        if self.process_group.is_main_process and not path.exists():
            write_atomically(path, str(chunk_size))
        self.process_group.wait_for_everyone()
        return int(path.read_text())

    def write_file(self, name: str, content: bytes) -> Path:
        """Write an output file, replacing any that an interrupted process left."""
        return write_atomically(self.directory / name, content, replace=True)

    def publish_files(self, renderers: Mapping[str, Callable[[], str]]) -> None:
        """Write the missing files in the main process, in order, while the others wait.

        Args:
            renderers: For each file name, a function that returns its content.
        """
        if self.process_group.is_main_process:
            for name, render_content in renderers.items():
                if not (self.directory / name).exists():
                    write_atomically(self.directory / name, render_content())
        self.process_group.wait_for_everyone()
