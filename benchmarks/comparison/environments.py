"""An environment for each peer. It sees this one's packages after its own, so all run on the same torch."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REQUIREMENTS = {
    "msprobe": "mindstudio-probe==26.2.0",
    "msprobe-8": "mindstudio-probe==8.2.1",
    "wandb": "wandb==0.32.0",
}
DEFAULT_ROOT = Path.home() / ".cache" / "trainermon-peers"


def python_of(peer, root):
    """Installs the peer unless it is there already. None if that fails."""
    home, requirement = Path(root, peer).absolute(), REQUIREMENTS[peer]
    python, stamp, wanted = home / "bin" / "python", home / "installed.txt", f"{requirement} beside {sys.prefix}"
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing {requirement} in {home}", file=sys.stderr)
    venv.create(home, clear=True, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": str(home), "platbase": str(home)}))
    (own / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "--quiet", requirement]
    done = subprocess.run(install, capture_output=True, text=True, check=False)
    if done.returncode:
        print(f"{requirement} is left out, since pip failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return None
    stamp.write_text(wanted)
    return python
