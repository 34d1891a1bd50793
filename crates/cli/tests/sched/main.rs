//! `cordage sched` and the RocksDB example, as separate unprivileged processes.

mod processes;
mod rocksdb;
