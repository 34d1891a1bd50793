//! Calls that fault rules fail. Posting and polling ask the rules themselves.

use super::prelude::*;

/// [`call!`], unless a rule fails this call of `$verb`.
macro_rules! breakable_call {
    ($verb:expr, $function:expr, $first:ident $(, $argument:ident)*) => {
        $crate::border::catch(|| {
            // SAFETY: the program keeps the verb's contract.
            #[allow(unused_unsafe)]
            unsafe { $crate::verbs::faults::check($verb, $first) }
        })
            .and_then(|()| call!($function, $first $(, $argument)*))
    };
}

/// The same for [`slot!`].
macro_rules! breakable_slot {
    ($verb:literal, ($($argument:ident: $type:ty),*) -> $result:ty, $returns:ident, $function:expr) => {
        slot!(($($argument: $type),*) -> $result, $returns, |$($argument: $type),*| {
            breakable_call!($verb, $function, $($argument),*)
        })
    };
}

/// What a verb is called on, if that is an object of a context.
pub trait Subject: Copy {
    /// Its context, and its number if it is a queue pair.
    ///
    /// # Safety
    /// It is null, or an object of its type.
    unsafe fn place(self) -> Option<(*mut ibv_context, Option<u32>)> {
        None
    }
}

macro_rules! subjects {
    ($($($type:ty),+ => |$object:ident| $place:expr;)*) => {$($(
        impl Subject for *mut $type {
            unsafe fn place(self) -> Option<(*mut ibv_context, Option<u32>)> {
                let $object = self;
                // SAFETY: the caller's promise. Every object begins with its context.
                #[allow(unused_unsafe)]
                (!self.is_null()).then(|| unsafe { $place })
            }
        }
    )+)*};
}

subjects! {
    ibv_context => |context| (context, None);
    ibv_pd, ibv_mr, ibv_comp_channel, ibv_cq, ibv_srq, ibv_ah => |object| (*object.cast(), None);
    ibv_qp => |qp| ((*qp).context, Some((*qp).qp_num));
}

impl Subject for *mut ibv_device {}
impl Subject for *mut ibv_dm {}
impl Subject for *mut ibv_async_event {}
impl Subject for *mut super::buffer::Opaque {}

/// Fails if a rule says that this call of `verb` does.
///
/// # Safety
/// `subject` is null, or an object of its type.
pub unsafe fn check(verb: &str, subject: impl Subject) -> Result<()> {
    // SAFETY: the caller's promise.
    let Some((context, qp)) = (unsafe { subject.place() }) else { return Ok(()) };
    // SAFETY: as above.
    let context = unsafe { <&Context>::from_c(context) }?;
    refuse(&context.device, family(verb), qp)
}

/// The name by which rules know a verb.
pub fn family(verb: &str) -> &str {
    match verb {
        "ibv_reg_mr_iova" | "ibv_reg_mr_iova2" | "ibv_reg_mr_ex" | "ibv_reg_buf_mr" => "ibv_reg_mr",
        "_ibv_query_gid_ex" => "ibv_query_gid",
        "ibv_create_ah_from_wc" => "ibv_create_ah",
        verb => verb,
    }
}

pub fn refuse(device: &fabric::Device, verb: &str, qp: Option<u32>) -> Result<()> {
    device
        .injected_errno(verb, qp)
        .map_or(Ok(()), |errno| Err(Errno(errno)))
        .because("a fault rule picked it")
}
