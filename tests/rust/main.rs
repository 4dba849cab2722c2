//! The fault simulation, the triggers under a controlled clock, and the contracts of the back ends.
//! They are one binary, since each would take as long to link.

#![cfg(test)]

mod aging;
mod capture;
mod chain;
mod contracts;
mod families;
mod following;
mod layers;
mod long_reads;
mod merging;
mod scans;
mod simulation;
mod stalls;
mod stored_forms;
mod triggers;
mod widening;
mod world;
