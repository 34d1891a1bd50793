//! Verbs' arguments and results, with what their C types say of them.

use std::any::TypeId;

use cordage_abi::verbs::*;

macro_rules! arguments {
    ($($variant:ident($type:ty $(, $alias:ty)*),)*) => {
        #[derive(Clone, Copy)]
        pub enum Arg {
            Nothing,
            Number(i128),
            /// To anything else.
            Pointer(usize),
            $($variant(*mut $type),)*
        }

        impl Arg {
            pub fn pointer(self) -> Option<usize> {
                match self {
                    Self::Nothing | Self::Number(_) => None,
                    Self::Pointer(address) => Some(address),
                    $(Self::$variant(pointer) => Some(pointer.addr()),)*
                }
            }
        }

        impl<T: 'static> From<*mut T> for Arg {
            fn from(pointer: *mut T) -> Self {
                $(if [TypeId::of::<$type>() $(, TypeId::of::<$alias>())*].contains(&TypeId::of::<T>())
                    && !pointer.is_null()
                {
                    return Self::$variant(pointer.cast());
                })*
                Self::Pointer(pointer.addr())
            }
        }
    };
}

// None of these is null. A second type begins like the first.
arguments! {
    Device(ibv_device),
    Context(ibv_context),
    Pd(ibv_pd),
    Td(ibv_td),
    Xrcd(ibv_xrcd),
    Mr(ibv_mr),
    Mw(ibv_mw),
    Dm(ibv_dm),
    Channel(ibv_comp_channel),
    Cq(ibv_cq, ibv_cq_ex),
    Srq(ibv_srq),
    Qp(ibv_qp, ibv_qp_ex),
    Ah(ibv_ah),
    CqRequest(ibv_cq_init_attr_ex),
    SrqRequest(ibv_srq_init_attr, ibv_srq_init_attr_ex),
    SrqAttributes(ibv_srq_attr),
    QpRequest(ibv_qp_init_attr, ibv_qp_init_attr_ex),
    QpAttributes(ibv_qp_attr),
    Address(ibv_ah_attr),
    Sends(ibv_send_wr),
    Receives(ibv_recv_wr),
    Pieces(ibv_sge),
    BadSend(*mut ibv_send_wr),
    BadReceive(*mut ibv_recv_wr),
    Completions(ibv_wc),
    Event(ibv_async_event),
    EventSource(*mut ibv_cq),
}

impl<T: 'static> From<*const T> for Arg {
    fn from(pointer: *const T) -> Self {
        pointer.cast_mut().into()
    }
}

impl From<()> for Arg {
    fn from((): ()) -> Self {
        Self::Nothing
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Arg {
            fn from(number: $type) -> Self {
                Self::Number(number as i128)
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, usize, i32, i64, isize);

impl Arg {
    /// What sort of object it is, if it is one that programs make and destroy.
    pub fn kind(self) -> Option<&'static str> {
        Some(match self {
            Self::Context(_) => "context",
            Self::Pd(_) => "protection domain",
            Self::Td(_) => "thread domain",
            Self::Xrcd(_) => "XRC domain",
            Self::Mr(_) => "region",
            Self::Mw(_) => "window",
            Self::Dm(_) => "block of device memory",
            Self::Channel(_) => "completion channel",
            Self::Cq(_) => "completion queue",
            Self::Srq(_) => "shared receive queue",
            Self::Qp(_) => "queue pair",
            Self::Ah(_) => "address handle",
            _ => return None,
        })
    }
}

/// A chain of work requests.
pub unsafe fn chain<'a, R: 'a>(
    first: *mut R,
    next: fn(&R) -> *mut R,
) -> impl Iterator<Item = &'a R> {
    // SAFETY: the caller has such a chain.
    unsafe { std::iter::successors(first.as_ref(), move |request| next(request).as_ref()) }
}

/// A scatter list, which is not looked at if no device would take its length.
pub unsafe fn pieces<'a>(list: *const ibv_sge, len: impl TryInto<usize>) -> &'a [ibv_sge] {
    match len.try_into() {
        // SAFETY: the caller has such a list.
        Ok(len @ 1..=64) if !list.is_null() => unsafe { std::slice::from_raw_parts(list, len) },
        _ => &[],
    }
}

/// The completion at which an extended queue's poll stands.
pub unsafe fn current(cq: *mut ibv_cq_ex) -> ibv_wc {
    // SAFETY: the caller is in a poll that has found one.
    unsafe {
        let read = |field: Option<unsafe extern "C" fn(_) -> u32>| field.map_or(0, |read| read(cq));
        ibv_wc {
            wr_id: (*cq).wr_id,
            status: (*cq).status,
            opcode: read((*cq).read_opcode),
            byte_len: read((*cq).read_byte_len),
            imm_data: read((*cq).read_imm_data),
            qp_num: read((*cq).read_qp_num),
            src_qp: read((*cq).read_src_qp),
            wc_flags: read((*cq).read_wc_flags),
            ..Default::default()
        }
    }
}
