"""The unit that data hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Document:
    """Tokens that attend to one another, and to no other document's."""

    ids: NDArray[np.integer]
    # Whether each token is learned, that is, predicted from those before it. The first never is.
    learned: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)
