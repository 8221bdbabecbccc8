"""Which of the driver's folders Ray puts on its workers' Python path."""

import sys
from pathlib import Path

from ray.job_config import JobConfig


class DriversPathOnly(JobConfig):
    """Ray would add the current folder, whose files may shadow Samestep or any library."""

    def _serialize(self) -> str:
        own = {Path(folder).resolve() for folder in sys.path}
        offered = self._py_driver_sys_path
        self._py_driver_sys_path = [folder for folder in offered if Path(folder).resolve() in own]
        return super()._serialize()
