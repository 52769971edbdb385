"""Neural Motifs (Zellers, Yatskar, Thomson and Choi 2018): context from highway LSTMs.

Departures: the decoder corrects the detector's logits instead of replacing them, and each
object's weight scales its update of the LSTM state. In the paper every weight is 1.

Shapes: B images, N objects, R pairs, C classes, P predicates, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models.heads.config import ContextConfig
from relscene.models.heads.frequency import compute_log_frequencies
from relscene.models.layers import Tensors, scan_sequence

_MAX_LABEL_WIDTH = 100


def _run_cell(projected: Tensor, recurrent: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """projected (B, 6D), recurrent (B, 5D) and cell (B, D) -> the next hidden and cell states."""
    width = cell.shape[1]
    summed = projected[:, : 5 * width] + recurrent
    gates = summed[:, : 4 * width].sigmoid().chunk(4, dim=1)
    input_gate, forget_gate, output_gate, highway_gate = gates
    cell = forget_gate * cell + input_gate * summed[:, 4 * width :].tanh()
    hidden = output_gate * cell.tanh()
    return highway_gate * hidden + (1 - highway_gate) * projected[:, 5 * width :], cell


class HighwayLstm(nn.Module):
    """One layer in one direction."""

    def __init__(self, input_width: int, config: ContextConfig) -> None:
        super().__init__()
        self.width = width = config.width
        self.projection = nn.Linear(input_width, 6 * width)
        self.dropout = nn.Dropout(config.dropout)
        self.recurrence = nn.Parameter(torch.empty(5 * width, width))
        with torch.no_grad():
            for block in (*self.projection.weight.split(width), *self.recurrence.split(width)):
                nn.init.orthogonal_(block)
            self.projection.bias.zero_()[width : 2 * width] = 1

    def prepare_sequence(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """inputs (N, B, input_width) -> their projection, a dropout mask and the initial states."""
        projected = self.projection(inputs).float()
        shape = inputs.shape[1], self.width
        states = projected.new_zeros(shape), projected.new_zeros(shape)
        return projected, self.dropout(projected.new_ones(shape)), states

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        projected, mask, initial_states = self.prepare_sequence(inputs)
        recurrence = self.recurrence

        def run_step(states: Tensors, row: Tensors) -> tuple[Tensors, Tensor]:
            (hidden, cell), (step_input, weight) = states, row
            output, next_cell = _run_cell(step_input, F.linear(hidden * mask, recurrence), cell)
            return (hidden + weight * (output - hidden), cell + weight * (next_cell - cell)), output

        # The exporter cannot broadcast inside a loop body.
        weights = weights.expand(-1, -1, self.width).contiguous()
        return scan_sequence(run_step, initial_states, (projected, weights))


class AlternatingLstm(nn.Module):
    """Stacked layers whose directions alternate, starting forward."""

    def __init__(self, input_width: int, layer_count: int, config: ContextConfig) -> None:
        super().__init__()
        widths = [input_width] + [config.width] * (layer_count - 1)
        self.layers = nn.ModuleList(HighwayLstm(width, config) for width in widths)

    def forward(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """inputs (B, N, input_width) and weights (B, N), 0 for padding -> (B, N, D)."""
        states, weights = inputs.transpose(0, 1), weights.transpose(0, 1)[..., None]
        for layer in self.layers:
            states, weights = layer(states, weights).flip(0), weights.flip(0)
        return (states.flip(0) if len(self.layers) % 2 else states).transpose(0, 1)


class LabelDecoder(nn.Module):
    """Classifies the objects in order, each conditioned on the previous label."""

    def __init__(self, config: ContextConfig, class_count: int) -> None:
        super().__init__()
        self.lstm, self.start_index = HighwayLstm(config.width, config), class_count
        width = min(_MAX_LABEL_WIDTH, config.word_width)
        self.label_embedding = nn.Parameter(torch.randn(class_count + 1, width))
        self.label_projection = nn.Linear(width, 6 * config.width, bias=False)
        self.classifier = nn.Parameter(torch.zeros(class_count + 1, config.width))

    def forward(self, context: Tensor, prior: Tensor, forced_labels: Tensor) -> Tensor:
        """context (B, N, D) and prior (B, N, C + 1) -> logits (B, N, C + 1).

        ``forced_labels`` (B, N) are fed back instead of the predictions, except where negative.
        """
        projected, mask, initial_states = self.lstm.prepare_sequence(context.transpose(0, 1))
        label_inputs = self.label_projection(self.label_embedding)
        recurrence, classifier = self.lstm.recurrence, self.classifier

        def run_step(states: Tensors, row: Tensors) -> tuple[Tensors, Tensor]:
            (hidden, cell, label), (step_input, step_prior, forced) = states, row
            step_input = step_input + label_inputs.index_select(0, label)
            hidden, cell = _run_cell(step_input, F.linear(hidden * mask, recurrence), cell)
            logits = step_prior + F.linear(hidden, classifier)
            return (hidden, cell, torch.where(forced < 0, logits[:, :-1].argmax(1), forced)), logits

        start = forced_labels.new_full(forced_labels.shape[:1], self.start_index)
        rows = projected, prior.transpose(0, 1), forced_labels.transpose(0, 1)
        return scan_sequence(run_step, (*initial_states, start), rows).transpose(0, 1)


class ProductScorer(nn.Module):
    """Classifies the product of the subject, object and union features, plus a frequency bias."""

    def __init__(self, config: ContextConfig, predicate_count: int) -> None:
        super().__init__()
        self.role_projection = nn.Linear(config.width, 2 * config.union_width)
        self.classifier = nn.Linear(config.union_width, predicate_count + 1)
        nn.init.ones_(self.role_projection.bias)  # the product starts as the union feature

    def forward(
        self, subjects: Tensor, objects: Tensor, union: Tensor, frequencies: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Three features (R, union_width) and frequencies -> logits (R, P + 1) and embeddings."""
        embeddings = subjects * objects * union
        return self.classifier(embeddings) + compute_log_frequencies(frequencies), embeddings
