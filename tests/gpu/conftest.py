import json
import os
from pathlib import Path

import pytest


@pytest.fixture
def data():
    return Path(os.environ["CHECK_DATA"])


@pytest.fixture
def report():
    """Adds figures to the check's result at once, so that a later failure does not lose them."""
    figures = {}

    def report(**more):
        figures.update(
            {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in more.items()}
        )
        Path(os.environ["CHECK_FIGURES"]).write_text(json.dumps(figures))

    return report
