"""The table of settings."""

from collections.abc import Mapping
from typing import Any

Given = Mapping[str, Any]
