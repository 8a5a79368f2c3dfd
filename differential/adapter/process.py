"""What any process that runs SGLang's cache needs first."""

import logging
import warnings

import torch

from .exceptions import swallowed


def quieten() -> None:
    # Tiny pools make SGLang warn all the time. A fork hangs once torch has used threads.
    logging.disable(logging.WARNING)
    logging.getLogger("sglang").addHandler(swallowed)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
