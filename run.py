"""Runs InferenceOS from this checkout, setting up a private environment the first time.

python run.py tune --effort quick     any inferenceos command
python run.py test                    the tests; further arguments go to pytest
"""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extras: str) -> None:
    stamp = ENVIRONMENT / f"installed{extras}"
    wanted = f"{ROOT}\n".encode() + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing InferenceOS into {ENVIRONMENT} ...", file=sys.stderr)
    venv.create(ENVIRONMENT, symlinks=os.name != "nt")
    # The pip that is already here, since some systems ship Python without the means to make one.
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        PYTHON,
        "install",
        "--quiet",
        "--disable-pip-version-check",
    ]
    done = subprocess.run([*pip, "-e", f".{extras}"], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\npip could not install InferenceOS.")
    stamp.write_bytes(wanted)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script meets whichever Python is there
        sys.exit("InferenceOS needs Python 3.11 or newer.")
    if arguments[:1] == ["test"]:
        install("[dev]")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", *arguments[1:]]
    else:
        install("")
        command = [str(PYTHON), "-m", "inferenceos", *arguments]
    if os.name != "nt":
        os.execv(PYTHON, command)
    # Windows has no exec. The child gets Ctrl+C too, and we wait for it to clean up.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main(sys.argv[1:])
