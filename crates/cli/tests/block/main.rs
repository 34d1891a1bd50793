//! `cordage block`, with real processes and real clients.

mod commands;
mod deaths;
mod files;
mod guest;
mod programs;
mod site;
mod tenants;
