"""A folder for the engines' path, with what installing reshard beside them would add to their environment."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from tests.support.offline import ROOT

LACKING = ("botocore", "dateutil", "ml_dtypes", "six", "zlib_ng")  # of the packages that reshard needs
_WRITE_METADATA = "import sys, setuptools.build_meta as backend; backend.prepare_metadata_for_build_wheel(sys.argv[1])"


def site_folder(folder: Path) -> Path:
    """It has the dist-info that the build backend makes of pyproject.toml, and so the real entry points."""
    folder.mkdir()
    subprocess.run([sys.executable, "-c", _WRITE_METADATA, folder], cwd=ROOT, check=True, capture_output=True)
    for name in LACKING:
        spec = importlib.util.find_spec(name)
        origin = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        (folder / origin.name).symlink_to(origin)
    return folder
