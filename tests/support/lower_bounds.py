"""Prints pip constraints that hold each dependency of a pyproject.toml at exactly its lower bound.

python tests/support/lower_bounds.py PYPROJECT
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def pin(requirement):
    for specifier in requirement.specifier:
        if specifier.operator == ">=":
            return f"{requirement.name}=={specifier.version}"
    sys.exit(f"the dependency {requirement} has no lower bound; give it one with >=")


def main(pyproject):
    project = tomllib.loads(Path(pyproject).read_text())["project"]
    for line in project["dependencies"]:
        print(pin(Requirement(line)))


if __name__ == "__main__":
    main(*sys.argv[1:])
