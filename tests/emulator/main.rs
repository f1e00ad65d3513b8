//! The GPU host code and the kernels' source on the emulator, with no JAX in the process, so that
//! the sanitizers can watch them. `make emulator` builds the library.

mod balance;
mod cluster;
mod faults;
mod library;
mod mori;
mod protocol;
mod self_check;
mod shmem;
mod streams;
mod strictness;
mod verbs;
