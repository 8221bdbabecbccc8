"""Finding the checkpoint that a run goes on from. Nothing here changes the run's folder."""

from collections.abc import Mapping

from orchestrator.run_folder import RunFolder
from orchestrator.terminal import Terminal
from pipelines.errors import InputError
from pipelines.places import Place


def resume_step(
    folder: RunFolder, terminal: Terminal, known_flaws: Mapping[int, Place] | None = None
) -> int:
    """Return the newest step whose checkpoint can be read, or 0 if the run has never saved one.

    `known_flaws` has, by step, a file that workers have failed to read.
    """
    checkpoints = folder.checkpoints
    record = folder.record()
    flaws = {}
    last_saved = (record and record.saved_step) or folder.finished_steps
    if last_saved and not checkpoints.has(last_saved):
        flaws[last_saved] = checkpoints.flaw(last_saved)
    for step in reversed(checkpoints.steps()):
        known = (known_flaws or {}).get(step)
        is_still_there = known is not None and known.exists()  # or else it has been written anew
        if flaw := known if is_still_there else checkpoints.flaw(step):
            flaws[step] = flaw
            continue
        for later, file in flaws.items():
            if later < step:
                continue
            terminal.say_once(
                f"{file} is damaged or missing, so the checkpoint of step {later} is passed over. "
                "To use it, stop the run, restore the file and run the same command."
            )
        return step
    if not folder.has_saved:
        return 0
    if checkpoints.steps():
        seen = f"{flaws[max(flaws)]} is damaged or missing, and no other checkpoint can be read"
    else:
        seen = f"{checkpoints.folder} has lost its last checkpoint, and has no other"
    raise _cannot_go_on(folder, seen)


def require_last_checkpoint(folder: RunFolder) -> None:
    """Refuse to extend a finished run from before its end, which would train other steps anew."""
    if folder.finished_steps and (file := folder.checkpoints.flaw(folder.finished_steps)):
        seen = f"{folder.path} has lost its last checkpoint, so it cannot be extended"
        raise _cannot_go_on(folder, f"{seen}: {file} is damaged or missing")


def _cannot_go_on(folder: RunFolder, seen: str) -> InputError:
    other = "start again with name=NEW"
    if folder.has_model:
        other = f"start from the run's model, with name=NEW model.pretrained={folder.path}"
    return InputError(f"{seen}. Restore it and run the same command, or {other}.")
