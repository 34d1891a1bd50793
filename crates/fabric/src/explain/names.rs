//! What `verbs.h` calls things, which is what people search for.

/// Names by value, separated by spaces. A `-` is a value without one.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    prefix: &'static str,
    list: &'static str,
}

/// `enum ibv_wc_status`.
pub const STATUSES: Names = Names::new(
    "IBV_WC_",
    "SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR \
     BAD_RESP_ERR LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR \
     RNR_RETRY_EXC_ERR LOC_RDD_VIOL_ERR REM_INV_RD_REQ_ERR REM_ABORT_ERR INV_EECN_ERR \
     INV_EEC_STATE_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR",
);
/// `enum ibv_qp_state`.
pub const STATES: Names = Names::new("IBV_QPS_", "RESET INIT RTR RTS SQD SQE ERR");
/// `enum ibv_qp_type`.
pub const TYPES: Names = Names::new("IBV_QPT_", "- - RC UC UD - - - RAW_PACKET XRC_SEND XRC_RECV");
/// The bits of `enum ibv_access_flags`.
pub const RIGHTS: Names = Names::new(
    "IBV_ACCESS_",
    "LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND ZERO_BASED ON_DEMAND HUGETLB \
     - - - - - - - - - - - - RELAXED_ORDERING",
);

impl Names {
    /// The names in `list` all begin with `prefix` in C.
    pub const fn new(prefix: &'static str, list: &'static str) -> Self {
        Self { prefix, list }
    }

    fn find(self, value: u32) -> Option<&'static str> {
        self.list.split(' ').nth(value as usize).filter(|name| *name != "-")
    }

    /// A value's name without the prefix, or else its number.
    pub fn short(self, value: u32) -> String {
        self.find(value).map_or_else(|| value.to_string(), Into::into)
    }

    /// The same with the prefix.
    pub fn full(self, value: u32) -> String {
        self.find(value).map_or_else(|| value.to_string(), |name| format!("{}{name}", self.prefix))
    }

    fn each_bit(self, bits: u32, prefix: &str) -> Vec<String> {
        let name = |bit| match self.find(bit) {
            Some(name) => format!("{prefix}{name}"),
            None => format!("{:#x}", 1u32 << bit),
        };
        (0..32).filter(|bit| bits >> bit & 1 != 0).map(name).collect()
    }

    /// Bits' short names, as in `A|B`.
    pub fn flags(self, bits: u32) -> String {
        if bits == 0 { "0".into() } else { self.each_bit(bits, "").join("|") }
    }

    /// Bits' full names, for a sentence.
    pub fn listed(self, bits: u32) -> String {
        list(&self.each_bit(bits, self.prefix))
    }
}

/// As in "a, b and c".
pub fn list(items: &[String]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}

/// As in "1 byte" and "8 bytes".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
