"""From the words of a table of any size to its grid."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ...modules.saved_module import SavedModule
from .assembly import assemble
from .cues import OF_A_PAIR, OF_A_WORD, Cues
from .grids import Grid
from .layer import EdgeConv, nearest_neighbours
from .model import RELATIONS, Placeless
from .words import Words

_WIDTH, _K, _PAIRS_AT_ONCE = 64, 12, 2**14
_REACHES = ((0.3, 1.0), (0.03, 1.0), (1.0, 0.3), (0.3, 1.0), (0.03, 1.0))
"""For each layer, what a step across and a step down count in the search for neighbours. So words
hear in turn from those around them, those on their line, and those in their column."""


class GridNet(SavedModule):
    """Edge convolutions over a table's words, and a classifier of pairs.

    Unlike `TableNet`, it measures in heights of a word, and the page's image is optional.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(OF_A_WORD, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH)
        )
        self.layers = nn.ModuleList()
        for _ in _REACHES:
            self.layers.append(layer := EdgeConv(4 + _WIDTH, (_WIDTH, _WIDTH), k=_K))
            register_parametrization(layer.dense[0], "weight", Placeless())
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in _REACHES)
        self.as_first, self.as_second = nn.Linear(_WIDTH, 96), nn.Linear(_WIDTH, 96, bias=False)
        self.between = nn.Linear(OF_A_PAIR, 96, bias=False)
        self.classify = nn.Sequential(
            nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, len(RELATIONS))
        )

    def vertices(self, cues: Cues) -> tuple[Tensor, Tensor]:
        """The features of each word (N, F), and all the neighbours that it heard from (N, K)."""
        device = self.between.weight.device
        nodes, heard = self.embed(cues.of_words().to(device)), {}
        for layer, norm, reach in zip(self.layers, self.norms, _REACHES, strict=True):
            weights = torch.tensor(reach)
            if reach not in heard:
                heard[reach] = nearest_neighbours((cues.centres * weights)[None], k=_K)
            x = torch.cat([(cues.boxes * weights.repeat(2)).to(device), nodes], 1)
            nodes = nodes + 0.5 * norm(layer(x[None], neighbours=heard[reach].to(device))[0])
        return nodes, torch.cat(list(heard.values()), 2)[0]

    def pairs(self, cues: Cues, nodes: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """Logits (pairs, 3) that words `i` and `j` share a row, a column and a cell."""
        place = cues.centres.sum(1)
        i, j = torch.where(place[i] <= place[j], torch.stack([i, j]), torch.stack([j, i]))
        between = self.between(cues.of_pairs(i, j).to(nodes.device))
        first, second = (
            part(nodes).index_select(0, rows.to(nodes.device))
            for part, rows in ((self.as_first, i), (self.as_second, j))
        )
        logits: Tensor = self.classify(first + second + between)
        return logits

    @torch.no_grad()
    def forward(self, words: Words) -> Tensor:
        """Probabilities (N, N, 3) for all pairs, on the CPU. Training calls `pairs` instead."""
        cues, count = Cues(words), len(words.texts)
        nodes, found = self.vertices(cues)[0], torch.ones(count, count, len(RELATIONS))
        for i, j in torch.triu_indices(count, count, 1).split(_PAIRS_AT_ONCE, 1):
            found[i, j] = found[j, i] = self.pairs(cues, nodes, i, j).sigmoid().cpu()
        return found

    def read(self, words: Words) -> Grid:
        """The likeliest grid. Every word is in one cell, and no two cells overlap."""
        return Grid.of(words, assemble(words.boxes, self(words)))
