"""moorline as it was at a commit."""

import shutil
import subprocess


def check_out(commit, folder):
    """The folder from which to import moorline as it was then."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(folder.resolve() / "src")
