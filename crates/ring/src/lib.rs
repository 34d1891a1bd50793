//! Shared segments, rings and doorbells.
