//! A safe layer over XLA's typed FFI.
//!
//! [`target!`](crate::target) turns a function of a [`Call`] into a [`Target`] that Python
//! registers. Registration stays in Python because its C struct differs between XLA releases;
//! everything used here has one layout from FFI 0.3 on.

mod api;
mod buffer;
mod call;
mod future;
mod launch;
mod site;
#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
pub mod sys;
mod target;

pub use api::API_VERSION;
pub use buffer::{Buffer, Buffers};
pub use call::Call;
pub use future::{Deferred, num_deferred};
pub use launch::{Launch, Launches};
pub use site::{SITE_TYPE_NAME, next_site, site_type};
pub use target::{Extras, Memory, Target, enter};
