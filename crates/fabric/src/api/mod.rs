//! The public handles.

mod completion;
mod device;
mod queue_pair;
mod region;
mod shared_receive;
mod wait;
mod xrc;

use std::sync::Arc;

pub use self::completion::{CompletionChannel, CompletionQueue, CompletionQueueOptions};
pub use self::device::{Device, ProtectionDomain};
pub(crate) use self::queue_pair::Recipe;
pub use self::queue_pair::{QueuePair, QueuePairOptions};
pub use self::region::{RawRegion, Region, Window, WindowKind};
pub use self::shared_receive::SharedReceiveQueue;
pub use self::xrc::XrcDomain;
pub use crate::engine::AsyncEvent;

/// An object's hold on another that it uses.
type Hold = Arc<dyn Send + Sync>;

/// Gives a handle a short `Debug` and, if it wraps an `Arc`, `is_in_use`.
macro_rules! handle {
    ($name:ident) => {
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
    ($name:ident, used by $users:literal) => {
        $crate::api::handle!($name);

        impl $name {
            #[doc = concat!("Whether ", $users, " uses it. If so, dropping this handle does not end it yet.")]
            pub fn is_in_use(&self) -> bool {
                std::sync::Arc::strong_count(&self.0) > 1
            }
        }
    };
}
pub(crate) use handle;
