//! The runtime's limits. A call that would pass one is refused at once, unless it says otherwise.

/// Unfinished tasks in one runtime.
pub const MAX_CAPACITY: usize = 1 << 22;
/// Threads in one pool.
pub const MAX_THREADS: usize = 1024;
/// Kinds of processor.
pub const MAX_KINDS: usize = 64;
/// Systems within systems.
pub const MAX_DEPTH: usize = 32;
/// Bytes of a task's name. The rest is cut off.
pub const MAX_NAME: usize = 32;
/// Bytes that a task's closure and its buffers' addresses may take without an allocation.
pub const MAX_INLINE: usize = 192;
/// Buffers in one call of a kernel.
pub const MAX_OPERANDS: usize = 8;
/// Bytes in all the buffers of one call to a remote pool.
pub const MAX_CALL_BYTES: usize = 64 << 20;
/// Remote pools that one call may outlive. It fails with the last of them.
pub const MAX_ATTEMPTS: u8 = 3;
/// Failures and missed deadlines that are described. All are counted.
pub const MAX_FAILURES: usize = 64;
/// Connections to one server. Each call that a remote pool is given at once takes one.
pub const MAX_CALLERS: usize = 1024;
