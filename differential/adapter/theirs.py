"""Names for SGLang's and torch's objects, which have no type information. Each says what a value is."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
Core: TypeAlias = Any  # a tree core, Python or Rust
Req: TypeAlias = Any
RequestKv: TypeAlias = Any  # what a request holds
Batch: TypeAlias = Any
Key: TypeAlias = Any  # a RadixKey
Kind: TypeAlias = Any  # a ComponentType
Params: TypeAlias = Any  # the arguments of a call on the cache or the core
Result: TypeAlias = Any  # what such a call returns
Receipt: TypeAlias = Any  # of a lock
Transfer: TypeAlias = Any  # a PoolTransfer
Operation: TypeAlias = Any  # of the storage workers
Cache: TypeAlias = Any  # a UnifiedRadixCache
Rows: TypeAlias = Any  # the pool of requests' rows of slots
KvPool: TypeAlias = Any
Allocator: TypeAlias = Any
Storage: TypeAlias = Any  # what ties rows, pool and allocator together
Arguments: TypeAlias = Any  # ServerArgs, or the value of one of them
Server: TypeAlias = Any  # the Scheduler
Message: TypeAlias = Any  # to or from it
Adder: TypeAlias = Any  # a PrefillAdder
Action: TypeAlias = Any  # what a core asks of its controller
