"""The policies and strategies that the target offers, and that the spec has never heard of."""

from __future__ import annotations

import argparse
import re

from sglang.srt.mem_cache import utils
from sglang.srt.server_args import ServerArgs

from radixspec.differential.formats.config import EVICTION, WORD
from radixspec.differential.formats.launch import CHOICES, NOT_DRAWN


def new_choices() -> dict[str, list[str]]:
    """By flag."""
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    offered = {action.dest: list(action.choices or ()) for action in parser._actions if action.dest in CHOICES}
    offered[EVICTION] = [*offered.get(EVICTION, ()), *getattr(utils, "_EVICTION_POLICY_FACTORIES", ())]
    new = {flag: set(own) - {*CHOICES[flag], *NOT_DRAWN} for flag, own in offered.items()}
    return {flag: sorted(it for it in own if re.search(WORD, str(it))) for flag, own in sorted(new.items()) if own}
