"""Media keys. In a case with `media`, prompt tokens 2 and 3 are two images, which SGLang sees as one placeholder id.

Only the identity that travels with a key tells them apart, so the spec needs no rule for them.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from radixspec.differential.formats.operations import VOCABULARY

IMAGES = (2, 3)
PLACEHOLDER = VOCABULARY
_images: list[dict[bytes, int]] = []  # while such a case runs: each image, by the identity at its position


@contextmanager
def enabled() -> Iterator[None]:
    _images.append({})
    try:
        yield
    finally:
        _images.pop()


def as_output(token: int) -> int:
    """A model does not emit images."""
    return 1 if _images and token in IMAGES else token


def encode(tokens: Sequence[int]) -> tuple[Sequence[int], dict[str, object]]:
    """SGLang's token ids, and the argument that gives a key its identity."""
    if not _images:
        return array("q", tokens), {}
    from sglang.srt.multimodal.cache.prefix_identity import MediaCacheSpan, MediaPrefixIdentity

    places = [at for at, token in enumerate(tokens) if token in IMAGES]
    identity = MediaPrefixIdentity.from_spans([MediaCacheSpan(at, at + 1, bytes([tokens[at]]) * 32) for at in places])
    _images[-1].update((digest, tokens[at]) for at, digest in identity.boundaries)
    return array("q", [PLACEHOLDER if token in IMAGES else token for token in tokens]), {"media_identity": identity}


def decode(ids: Sequence[int], owner: object, attribute: str) -> Sequence[int]:
    """The case's tokens for a key or a request. A placeholder that has lost its identity stays one."""
    if not _images:
        return ids
    identity = getattr(owner, attribute)
    return [_images[-1].get(identity.at(at), each) if each == PLACEHOLDER else each for at, each in enumerate(ids)]
