"""Copy a finished run's model into the package: python scripts/ship.py runs/NAME

Tensors that a base model ("default" or "easg-dense") also has are stored once.
Run build_graphs.py afterwards.
"""

import sys
from pathlib import Path

from relscene.checkpoints.format import (
    BASE_MODELS,
    SHIPPED,
    find_checkpoint,
    read_checkpoint,
    write_checkpoint,
)

run_directory = Path(sys.argv[1])
path = SHIPPED / f"{run_directory.name}.safetensors"
checkpoint = read_checkpoint(find_checkpoint(run_directory))
write_checkpoint(path, checkpoint, borrow=run_directory.name not in BASE_MODELS)
print(path, read_checkpoint(path).card.scores)
