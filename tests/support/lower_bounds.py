"""Prints pip constraints that hold each dependency of a pyproject.toml at exactly its lower bound.

    python tests/support/lower_bounds.py PYPROJECT [EXTRA...]

torch is the exception, and stays at the version in constraints.txt. CI has that as a small build
for the CPU, while the lowest version would bring several gigabytes of CUDA libraries.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"


def pin(requirement):
    if requirement.name == "torch":
        return next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch=="))
    for specifier in requirement.specifier:
        if specifier.operator == ">=":
            return f"{requirement.name}=={specifier.version}"
    sys.exit(f"the dependency {requirement} has no lower bound; give it one with >=")


def main(pyproject, *extras):
    project = tomllib.loads(Path(pyproject).read_text())["project"]
    for group in (project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras)):
        for line in group:
            print(pin(Requirement(line)))


if __name__ == "__main__":
    main(*sys.argv[1:])
