"""Access to the files in fixtures/version_1, which relscene 8fb673f wrote."""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "version_1"
MANIFEST_SUFFIX = ".seeded.json"


def generate_tensor(name, dtype, shape, mean, amplitude):
    """Return values within ``mean`` ± ``amplitude``, seeded by ``name``.

    NumPy guarantees the raw PCG64 stream across releases, unlike Generator's distributions.
    """
    count = math.prod(shape)
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(count // 8 + 1)
    levels = (mean + amplitude * (np.arange(256) - 127.5) / 128).astype(dtype)
    return levels[words.astype("<u8").view(np.uint8)[:count]].reshape(shape)


def expand_manifest(manifest_path, output_path):
    """Write the safetensors file that a manifest describes."""
    manifest = json.loads(manifest_path.read_text())
    tensors = {name: generate_tensor(name, *spec) for name, spec in manifest["tensors"].items()}
    save_file(tensors, output_path, manifest["metadata"])
    return output_path


def copy_checkpoint(name, directory):
    """Write the checkpoint ``name`` to ``directory`` and return its path."""
    source_path = FIXTURE_DIRECTORY / "checkpoints" / f"{name}.safetensors"
    if source_path.exists():
        return Path(shutil.copy(source_path, directory))
    return expand_manifest(source_path.with_suffix(MANIFEST_SUFFIX), directory / source_path.name)


def read_expected(name):
    """Return the outputs of 8fb673f that are recorded under ``name``."""
    return json.loads((FIXTURE_DIRECTORY / "expected" / f"{name}.json").read_text())
