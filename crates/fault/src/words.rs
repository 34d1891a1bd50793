//! The words of the rules' language.

use cordage_transport::Status;

use crate::rule::{Direction, Op};

/// The functions that a rule can fail. Each stands for its extended forms too.
pub const CALLS: &[&str] = &[
    "ibv_open_device",
    "ibv_query_device",
    "ibv_query_port",
    "ibv_query_gid",
    "ibv_alloc_pd",
    "ibv_dealloc_pd",
    "ibv_reg_mr",
    "ibv_dereg_mr",
    "ibv_create_comp_channel",
    "ibv_destroy_comp_channel",
    "ibv_create_cq",
    "ibv_resize_cq",
    "ibv_destroy_cq",
    "ibv_create_srq",
    "ibv_modify_srq",
    "ibv_query_srq",
    "ibv_destroy_srq",
    "ibv_create_qp",
    "ibv_modify_qp",
    "ibv_query_qp",
    "ibv_destroy_qp",
    "ibv_attach_mcast",
    "ibv_detach_mcast",
    "ibv_create_ah",
    "ibv_destroy_ah",
    "ibv_post_send",
    "ibv_post_recv",
    "ibv_post_srq_recv",
    "ibv_poll_cq",
    "ibv_req_notify_cq",
    "rdma_create_id",
    "rdma_bind_addr",
    "rdma_resolve_addr",
    "rdma_resolve_route",
    "rdma_listen",
    "rdma_connect",
    "rdma_accept",
    "rdma_disconnect",
];

/// Each with its name in `verbs.h`, between `IBV_WC_` and `_ERR`.
pub(crate) const STATUSES: &[(&str, &str, Status)] = &[
    ("retry-exceeded", "retry-exc", Status::RetryExceeded),
    ("rnr-retry-exceeded", "rnr-retry-exc", Status::RnrRetryExceeded),
    ("remote-access", "rem-access", Status::RemoteAccess),
    ("remote-invalid-request", "rem-inv-req", Status::RemoteInvalidRequest),
    ("remote-operation", "rem-op", Status::RemoteOperation),
    ("remote-abort", "rem-abort", Status::RemoteAbort),
    ("local-length", "loc-len", Status::LocalLength),
    ("local-operation", "loc-qp-op", Status::LocalOperation),
    ("local-protection", "loc-prot", Status::LocalProtection),
    ("local-access", "loc-access", Status::LocalAccess),
    ("flushed", "wr-flush", Status::Flushed),
    ("window-bind", "mw-bind", Status::WindowBind),
    ("bad-response", "bad-resp", Status::BadResponse),
    ("response-timeout", "resp-timeout", Status::ResponseTimeout),
    ("fatal", "fatal", Status::Fatal),
    ("general", "general", Status::General),
];

macro_rules! errnos {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}

pub(crate) const ERRNOS: &[(&str, i32)] = errnos! {
    ENOMEM EINVAL EIO EAGAIN EBUSY EPERM EACCES EFAULT ENODEV ENOENT ENOSPC EMFILE ENFILE EINTR ENOSYS
    EOPNOTSUPP ENOBUFS ETIMEDOUT ECONNREFUSED ECONNRESET EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH
    EHOSTUNREACH
};

pub(crate) const WORK: &[(&str, Op)] = &[
    ("send", Op::Send),
    ("write", Op::Write),
    ("read", Op::Read),
    ("atomic", Op::Atomic),
    ("bind", Op::Bind),
    ("recv", Op::Receive),
];

pub(crate) const FRAMES: &[(&str, Op)] = &[
    ("send", Op::Send),
    ("write", Op::Write),
    ("read", Op::Read),
    ("atomic", Op::Atomic),
    ("response", Op::Response),
    ("ack", Op::Ack),
    ("cm", Op::Management),
];

pub(crate) const PAYLOADS: &[(&str, Op)] =
    &[("send", Op::Send), ("write", Op::Write), ("response", Op::Response)];
pub(crate) const ARRIVALS: &[(&str, Op)] = &[("send", Op::Send), ("write", Op::Write)];
pub(crate) const POSTS: &[(&str, Op)] = WORK.split_at(WORK.len() - 1).0;

pub(crate) const DIRECTIONS: &[(&str, Direction)] =
    &[("out", Direction::Out), ("in", Direction::In), ("both", Direction::Both)];

/// The keys that every action takes, and those that say which occurrences.
const WHERE: &str = "process pid host device after";
const WHICH: &str = "nth every rate seed count";

/// An action's name, its keys in groups, and the operations that it can match.
pub(crate) struct Form {
    pub(crate) name: &'static str,
    keys: [&'static str; 3],
    pub(crate) ops: &'static [(&'static str, Op)],
}

impl Form {
    const fn new(
        name: &'static str,
        own: &'static str,
        ops: &'static [(&'static str, Op)],
    ) -> Self {
        Self { name, keys: [own, WHICH, WHERE], ops }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.keys.into_iter().flat_map(str::split_whitespace)
    }
}

pub(crate) const FORMS: &[Form] = &[
    Form::new("fail", "call errno op qp peer for", POSTS),
    Form::new("complete", "status op qp peer for", WORK),
    Form::new("drop", "dir op qp peer for", FRAMES),
    Form::new("delay", "time jitter op qp peer for", FRAMES),
    Form { name: "cap", keys: ["bandwidth op qp peer for", "", WHERE], ops: PAYLOADS },
    Form::new("rnr", "op qp peer for", ARRIVALS),
    Form::new("port-down", "op qp peer for", WORK),
    Form::new("port-up", "op qp peer for", WORK),
    Form::new("kill-qp", "op qp peer", WORK),
    Form::new("kill-device", "op", WORK),
    Form::new("reject", "reason dir peer for", &[]),
    Form::new("timeout", "time dir peer for", &[]),
    Form::new("partition", "op peer for", WORK),
];

pub(crate) const CAPTURE: &[Form] =
    &[Form { name: "capture", keys: ["process pid host device", "op qp peer", ""], ops: FRAMES }];

/// A word in the one spelling that is compared.
pub(crate) fn fold(word: &str) -> String {
    word.trim().to_lowercase().replace('_', "-")
}

/// The edits that turn one word into the other.
fn distance(a: &str, b: &str) -> usize {
    let mut row: Vec<_> = (0..=b.len()).collect();
    for (index, x) in a.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], index + 1);
        for (at, y) in b.bytes().enumerate() {
            let best = (diagonal + usize::from(x != y)).min(row[at] + 1).min(row[at + 1] + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[b.len()]
}

/// The end of a sentence about a word that is none of `choices`.
pub(crate) fn offer<'a>(word: &str, choices: impl Iterator<Item = &'a str> + Clone) -> String {
    let word = fold(word);
    let apart = |choice: &str| {
        let choice = fold(choice);
        let bare = choice.trim_start_matches("ibv-").trim_start_matches("rdma-");
        distance(&word, &choice).min(distance(&word, bare))
    };
    let nearest = choices.clone().min_by_key(|choice| apart(choice));
    let guess = nearest.filter(|choice| apart(choice) <= 2.min(word.len() / 2));
    let guess = guess.map(|choice| format!(" (did you mean {choice}?)")).unwrap_or_default();
    format!("{guess}; the choices are {}", choices.collect::<Vec<_>>().join(", "))
}
