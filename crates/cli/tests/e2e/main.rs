//! End-to-end tests: real programs, in separate processes, under the built executable.
//!
//! One module a topic, in one binary, so that they link once and run side by side.

mod cm;
mod commands;
mod differential;
mod ecosystem;
mod guards;
mod ibverbs_utils;
mod install;
mod operator;
mod perftest;
mod progress;
mod pyverbs;
mod real_devices;
mod remap;
mod run;
mod stress;
mod symbols;
mod verbs;
mod view;
mod virtual_hosts;
