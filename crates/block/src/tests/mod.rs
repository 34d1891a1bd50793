//! Tests of the logic, on simulated disks and links.

mod aoe;
mod cluster;
mod disk;
mod fuzz;
mod image;
mod model;
mod nbd;
mod scenarios;
mod simulation;
