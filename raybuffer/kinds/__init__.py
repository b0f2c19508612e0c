"""Well-known replay buffers, each a thin layer on a `Buffer` or, by `.remote`, a `Handle`."""

from raybuffer.kinds.episode import EpisodeBuffer
from raybuffer.kinds.off_policy import OffPolicyBuffer
from raybuffer.kinds.ring import RingBuffer
from raybuffer.kinds.sequence import SequenceBuffer
from raybuffer.kinds.tensor_dict import TensorDictBuffer
from raybuffer.kinds.vector_off_policy import VectorOffPolicyBuffer

__all__ = [
    "EpisodeBuffer",
    "OffPolicyBuffer",
    "RingBuffer",
    "SequenceBuffer",
    "TensorDictBuffer",
    "VectorOffPolicyBuffer",
]
