import hashlib
import json
from pathlib import Path
from typing import Any


def digest(**parts: Any) -> str:
    """The id of whatever these parts decide. Hashed here, since jsonb would rewrite numbers and key order."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, allow_nan=False).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
