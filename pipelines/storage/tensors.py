"""Writing safetensors files."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file


def save_tensors(arrays: dict[str, np.ndarray], path: str, metadata: Any = None) -> None:
    """As an ordinary file: readable as the umask allows, and with an OSError for a full disk."""
    Path(path).touch()
    mode = os.stat(path).st_mode
    try:
        contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        save_file(contiguous, path, metadata and {"state": json.dumps(metadata)})
    except SafetensorError as error:
        code = int(str(error).rpartition("os error ")[2].split(")")[0])
        raise OSError(code, os.strerror(code), path) from None
    os.chmod(path, mode)
