"""`moe_train.doctor`. It lists the versions before it imports anything that might be broken."""

import platform
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from moe_train.arguments import type_checked
from moe_train.config.named_layouts import check_count
from moe_train.errors import first_line
from moe_train.tools.doctor.finding import Finding
from moe_train.tracking.mlflow_probe import probing_mlflow

_SHOWN = (
    "moe-train",
    "torch",
    "triton",
    "flash-attn",
    "fla-core",
    "deepspeed",
    "transformers",
    "accelerate",
)
_REINSTALL = "run `make install` in a new clone, which takes versions that work together"


@type_checked
def doctor(ranks: int | None = None) -> Iterator[Finding]:
    """Check this machine, as `moe-train doctor` does. A finding with a `fix` is a problem.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        ranks: how many to start. By default a launcher's, or one on each GPU, or 2 on a CPU.
    """
    if ranks is not None:
        check_count("ranks", ranks)
    return _findings(ranks)


def _findings(ranks: int | None) -> Iterator[Finding]:
    yield from _versions()
    with probing_mlflow() as ask_mlflow:  # which runs beside the other checks
        try:
            from moe_train.tools.doctor import machine, network
        except Exception as error:  # noqa: BLE001  (a broken package raises what it likes)
            yield Finding("versions", "imports", first_line(error), _REINSTALL)
        else:
            yield from machine.devices()
            yield from machine.kernels()
            yield from network.engines()
            yield network.bandwidth(ranks)
        yield Finding("tracking", "MLflow", *ask_mlflow())


def _versions() -> Iterator[Finding]:
    yield Finding("versions", "python", platform.python_version())
    fixes = {}
    for package in filter(_version, ("moe-train", "torch")):
        for requirement in map(Requirement, metadata.requires(package) or ()):
            if not _is_met(requirement):
                wanted = f"{requirement.name}{requirement.specifier}"
                fixes[requirement.name] = f"pip install '{wanted}', as {package} asks"
    for name in dict.fromkeys([*_SHOWN, "mlflow", *fixes]):
        yield Finding("versions", name, _version(name) or "not installed", fixes.get(name))


def _is_met(requirement: Requirement) -> bool:
    if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        return True
    installed = _version(requirement.name)
    return installed is not None and requirement.specifier.contains(installed, prereleases=True)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
