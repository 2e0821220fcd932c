"""The installed tree under test, staged where an ordinary user can read it."""

import fcntl
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any, Optional

from .process import Argument, words

CHECKOUT = Path(__file__).resolve().parents[2]
SHIMS = ("drivers/verbs/libibverbs.so.1", "drivers/preload/liburoce-preload.so")


class Tree:
    """Copies the tree at `prefix`, or else brings `build` up to date and installs it."""

    def __init__(self, build: Path, stage: Path, prefix: Optional[Path] = None,
                 sanitized_daemon: Optional[Path] = None,
                 sanitized_shims: Optional[Path] = None) -> None:
        self.build = build.resolve()
        self.stage = stage
        self.programs = stage / "programs"
        self.programs.mkdir(parents=True)
        self.prefix = shutil.copytree(prefix, stage / "prefix", symlinks=True) if prefix \
            else self._install(stage)
        self.sanitized = bool(sanitized_daemon or sanitized_shims)
        if sanitized_daemon:
            shutil.copy(sanitized_daemon, self.prefix / "bin/dpdk-uroce")
        if sanitized_shims:
            self.build = sanitized_shims.resolve()
            self._run("ninja", *SHIMS)
            for shim in SHIMS:
                shutil.copy(self.build / shim, self.prefix / "lib/uroce")

    def program(self, name: str) -> Path:
        """Builds a target of dts/programs if need be, and returns the path to run it by."""
        staged = self.programs / name
        if not staged.exists():
            self._run("ninja", f"dts/programs/{name}")
            shutil.copy(self.build / "dts/programs" / name, staged)
        return staged

    def _install(self, stage: Path) -> Path:
        targets = [Path(name).relative_to(self.build) for target in self._introspect("targets")
                   if target["installed"] for name in target["filename"]]
        self._run("ninja", "build.ninja", *targets)
        self._run("meson", "install", "--no-rebuild", "--destdir", stage)
        options = {option["name"]: option["value"] for option in self._introspect("buildoptions")}
        return stage / str(options["prefix"]).lstrip("/")

    def _introspect(self, topic: str) -> Any:
        self._run("ninja", "build.ninja")
        return json.loads((self.build / "meson-info" / f"intro-{topic}.json").read_text())

    def _run(self, *argv: Argument) -> None:
        # Parallel test runners share the build directory.
        with (self.build / "dts.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            done = subprocess.run(words(argv), cwd=self.build, text=True, stdout=subprocess.PIPE,
                                  stderr=subprocess.STDOUT)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(words(argv))} failed in {self.build}:\n{done.stdout}")
