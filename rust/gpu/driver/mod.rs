//! The GPU's runtime. The rest of the back end uses only these names, and does not name HIP.

mod hip;

pub use hip::*;
