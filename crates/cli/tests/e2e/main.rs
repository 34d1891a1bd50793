//! End-to-end tests: real programs, in separate processes, under the built executable.
//!
//! One module a topic, in one binary, so that they link once and run side by side.

mod ibverbs_utils;
mod perftest;
mod run;
mod verbs;
mod view;
