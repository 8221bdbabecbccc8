"""Making anew what is found damaged in the token cache."""

from collections.abc import Callable
from typing import TypeVar

from orchestrator.terminal import Terminal
from pipelines.cache import DamagedCache
from pipelines.storage import remove

Result = TypeVar("Result")


def mending_the_cache(
    work: Callable[[], Result], terminal: Terminal, rebuild: Callable[[], object] = lambda: None
) -> Result:
    """Does `work` again for as long as it finds damage that has not been mended before."""
    mended = set()
    while True:
        try:
            return work()
        except DamagedCache as damage:
            if (file := damage.args[0]) in mended:
                raise
            terminal.say(f"{file} in the token cache is damaged, and is made anew.")
            mended.add(file)
            remove(file)
            rebuild()
