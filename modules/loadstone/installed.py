"""Where the things that Loadstone fetches for itself are kept. They belong to the environment, not to a data folder."""

import sys
from pathlib import Path


def install_home() -> Path:
    """Inside the .venv that server.py made. Any other environment is its owner's, and is never written to."""
    if (own := Path(sys.prefix) / "loadstone").is_dir():
        return own
    import platformdirs  # not at the top: the first run's installer needs this module before anything is installed

    return platformdirs.user_data_path("loadstone", appauthor=False) / "installed"
