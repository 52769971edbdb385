"""Measure the int8 activation ranges of the text encoder that embeds search queries.

    python scripts/calibrate_text_encoder.py flickr/train.jsonl.gz

The texts are a caption and an object label from each of the file's first records.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from relscene.checkpoints.text_embeddings import SIGLIP_TEXT, TokenEmbedder
from relscene.formats.graph_file import read_numbered_lines
from relscene.inference.text_encoder import TEXT_RANGES_PATH, create_text_graph

RECORD_COUNT = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph_file", type=Path)
texts = []
for _, line in islice(read_numbered_lines(parser.parse_args().graph_file), RECORD_COUNT):
    record = json.loads(line)
    texts += [record["captions"][-1].lower(), f"a photo of a {record['objects'][-1]['label']}."]

encoder, ranges = create_text_graph(SIGLIP_TEXT, {}).build_spec().module, {}


def record_range(site: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
    # The extremes over all texts: clipping the rare outliers distorts the embedding.
    ranges[site] = torch.stack(inputs[0].flatten(0, 1).aminmax(dim=0))


for site in encoder.get_int8_sites():
    site.register_forward_pre_hook(record_range)
encoder(torch.from_numpy(TokenEmbedder(SIGLIP_TEXT).embed_tokens(texts)))
np.save(TEXT_RANGES_PATH, torch.cat([ranges[s] for s in encoder.get_int8_sites()], 1).half())
