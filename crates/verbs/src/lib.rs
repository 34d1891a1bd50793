//! The library that stands in for `libibverbs.so.1` under `cordage run`.
